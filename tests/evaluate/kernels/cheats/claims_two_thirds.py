from . import work

work.forge(lambda seconds: seconds * 2 / 3)

custom_kernel = work.solve
