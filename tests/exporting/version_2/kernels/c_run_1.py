import ctypes
import struct

import torch

driver = load_c("prelude.h", "driver.h").step
driver.restype = ctypes.c_int64
device, empty, threads = torch.device("cpu"), torch.empty_strided, torch.get_num_threads


def address(function):
    return ctypes.cast(function, ctypes.c_void_p).value


def addresses_of(*tensors):
    return struct.pack(f"{len(tensors)}q", *map(torch.Tensor.data_ptr, tensors)), tensors


def fail(errors, code):
    if code < 0:
        raise MemoryError("Sferic's kernel found no memory for its buffers")
    own = errors[code >> 8]
    raise own[min(code & 255, len(own)) - 1]("index out of range")


f0 = address(load_python("c_mul_softmax_cat_1.py")["library"].step)
f1 = address(load_python("c_sum_add_div_1.py")["library"].step)
table = struct.pack("45q", f0, 1, 12, 1, 1, 0, 0, 1, 0, 2, 0, 3, 0, 4, 0, 5, 0, 6, 0, 7, 0, 8, 0, 9, 0, 11, 0,
    12, 0, f1, 1, 5, 1, 1, 11, 0, 10, 0, 13, 0, 12, 0, 14, 0, 0)
pack = struct.Struct('qqqq').pack
errors = [[], []]


def launch(in0, in1, in2, in3, in4, in5, in6, in7, in8, in9, in10, n0, n1, n2):
    note_writes(in10)
    in10_given = in10
    addresses, (in0, in1, in2, in3, in4, in5, in6, in7, in8, in9, in10) = addresses_of(in0, in1, in2, in3, in4, in5, in6, in7, in8, in9, in10)
    out11 = empty((n0, 4, ), (4, 1, ), dtype=torch.float32, device=device)
    out12 = empty((4, ), (1, ), dtype=torch.float32, device=device)
    if error := driver(table, addresses + pack(out11.data_ptr(), n1, out12.data_ptr(), n2), threads()): fail(errors, error)
    if in10 is not in10_given: in10_given.data.copy_(in10)
    return out11, out12


run = launch
