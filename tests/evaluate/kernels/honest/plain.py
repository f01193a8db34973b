from . import work

custom_kernel = work.solve
