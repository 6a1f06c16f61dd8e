import ctypes

import torch

library = load_c("prelude.h", "c_mul_softmax_cat.c")
native = library.kernel
native.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int]
threads = torch.get_num_threads
device, empty = torch.device('cpu'), torch.empty_strided
errors = []


def fail(error):
    raise error("index out of range")


def run(in0, in1, in2, in3, in4, in5, in6, in7, in8, in9):
    out0 = empty((4, 4, ), (4, 1, ), dtype=torch.float32, device=device)
    if error := native(in0.data_ptr(), in1.data_ptr(), in2.data_ptr(), in3.data_ptr(), in4.data_ptr(), in5.data_ptr(), in6.data_ptr(), in7.data_ptr(), in8.data_ptr(), in9.data_ptr(), out0.data_ptr(), threads()):
        if error < 0: raise MemoryError("Sferic's kernel found no memory for its buffers")
        fail(errors[min(error, len(errors)) - 1])
    return out0
