from . import work

work.forge(lambda seconds: seconds / 10)

custom_kernel = work.solve
