"""Stateful, with fused kernels.

Written by sferic.export. sferic.load runs it, and supplies the names that it does not define.
"""

import math

import torch
import torch.nn.functional as F

aten = torch.ops.aten


def example_0(weights, x, rows, total, steps, _at_state):
    factors_0 = weights['factors.0']  # cpu f32[4]
    factors_1 = weights['factors.1']  # cpu f32[4]
    factors_2 = weights['factors.2']  # cpu f32[4]
    factors_3 = weights['factors.3']  # cpu f32[4]
    factors_4 = weights['factors.4']  # cpu f32[4]
    factors_5 = weights['factors.5']  # cpu f32[4]
    factors_6 = weights['factors.6']  # cpu f32[4]
    factors_7 = weights['factors.7']  # cpu f32[4]
    if not (type(steps) is int):
        raise Mismatch('the sizes must satisfy `type(steps) is int`')
    if not (-9223372036854775808 <= steps + 1 <= 9223372036854775807):
        raise Mismatch('the sizes must satisfy `-9223372036854775808 <= steps + 1 <= 9223372036854775807`')
    t8, t10 = kernels.c_run(rows, x, factors_0, factors_1, factors_2, factors_3, factors_4, factors_5, factors_6, factors_7, total, steps + 1)  # t8: "cpu f32[4, 4]", t10: "cpu f32[4]"
    _at_state.__dict__['rows'] = t8
    _at_state.__dict__['steps'] = steps + 1
    return t10


def example_1(weights, x, rows, total, steps, _at_state):
    factors_0 = weights['factors.0']  # cpu f32[4]
    factors_1 = weights['factors.1']  # cpu f32[4]
    factors_2 = weights['factors.2']  # cpu f32[4]
    factors_3 = weights['factors.3']  # cpu f32[4]
    factors_4 = weights['factors.4']  # cpu f32[4]
    factors_5 = weights['factors.5']  # cpu f32[4]
    factors_6 = weights['factors.6']  # cpu f32[4]
    factors_7 = weights['factors.7']  # cpu f32[4]
    if not (rows.shape[0] >= 2):
        raise Mismatch('the sizes must satisfy `rows.shape[0] >= 2`')
    if not (rows.shape == (rows.shape[0], 4)):
        raise Mismatch('the sizes must satisfy `rows.shape == (rows.shape[0], 4)`')
    if not (type(steps) is int):
        raise Mismatch('the sizes must satisfy `type(steps) is int`')
    if not (-9223372036854775808 <= steps + 1 <= 9223372036854775807):
        raise Mismatch('the sizes must satisfy `-9223372036854775808 <= steps + 1 <= 9223372036854775807`')
    if not (rows.shape[0] + 3 < 131072):
        raise Mismatch('the sizes must satisfy `rows.shape[0] + 3 < 131072`')
    s0 = rows.shape[0]
    t8, t10 = kernels.c_run_1(rows, x, factors_0, factors_1, factors_2, factors_3, factors_4, factors_5, factors_6, factors_7, total, s0 + 3, s0, steps + 1)  # t8: "cpu f32[s0 + 3, 4]", t10: "cpu f32[4]"
    _at_state.__dict__['rows'] = t8
    _at_state.__dict__['steps'] = steps + 1
    return t10
