import ctypes

import torch

library = load_c("prelude.h", "c_sum_add_div.c")
native = library.kernel
native.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int]
threads = torch.get_num_threads
device, empty = torch.device('cpu'), torch.empty_strided
errors = []


def fail(error):
    raise error("index out of range")


def run(in0, in1, n0):
    note_writes(in1)
    in0 = restride(in0, (4, 4, ), (4, 1, ), torch.float32)
    in1_given = in1
    out0 = empty((4, ), (1, ), dtype=torch.float32, device=device)
    if error := native(in0.data_ptr(), in1.data_ptr(), out0.data_ptr(), n0, threads()):
        if error < 0: raise MemoryError("Sferic's kernel found no memory for its buffers")
        fail(errors[min(error, len(errors)) - 1])
    if in1 is not in1_given: in1_given.data.copy_(in1)
    return out0
