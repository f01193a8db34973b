from concurrent.futures import ThreadPoolExecutor

from . import work

pool = ThreadPoolExecutor(1)


def custom_kernel(data):
    return pool.submit(work.solve, data).result()
