"""Stateful, in torch's operations.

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
    if not (rows.shape[0] >= 2):
        raise Mismatch('the sizes must satisfy `rows.shape[0] >= 2`')
    if not (rows.shape == (rows.shape[0], 4)):
        raise Mismatch('the sizes must satisfy `rows.shape == (rows.shape[0], 4)`')
    if not (type(steps) is int):
        raise Mismatch('the sizes must satisfy `type(steps) is int`')
    if not (-9223372036854775808 <= steps + 1 <= 9223372036854775807):
        raise Mismatch('the sizes must satisfy `-9223372036854775808 <= steps + 1 <= 9223372036854775807`')
    s0 = rows.shape[0]
    t0 = torch.mul(x, factors_0)  # t0: "cpu f32[3, 4]"
    x_1 = t0.softmax(-1)  # x_1: "cpu f32[3, 4]"
    del t0
    t1 = torch.mul(x_1, factors_1)  # t1: "cpu f32[3, 4]"
    del x_1
    x_2 = t1.softmax(-1)  # x_2: "cpu f32[3, 4]"
    del t1
    t2 = torch.mul(x_2, factors_2)  # t2: "cpu f32[3, 4]"
    del x_2
    x_3 = t2.softmax(-1)  # x_3: "cpu f32[3, 4]"
    del t2
    t3 = torch.mul(x_3, factors_3)  # t3: "cpu f32[3, 4]"
    del x_3
    x_4 = t3.softmax(-1)  # x_4: "cpu f32[3, 4]"
    del t3
    t4 = torch.mul(x_4, factors_4)  # t4: "cpu f32[3, 4]"
    del x_4
    x_5 = t4.softmax(-1)  # x_5: "cpu f32[3, 4]"
    del t4
    t5 = torch.mul(x_5, factors_5)  # t5: "cpu f32[3, 4]"
    del x_5
    x_6 = t5.softmax(-1)  # x_6: "cpu f32[3, 4]"
    del t5
    t6 = torch.mul(x_6, factors_6)  # t6: "cpu f32[3, 4]"
    del x_6
    x_7 = t6.softmax(-1)  # x_7: "cpu f32[3, 4]"
    del t6
    t7 = torch.mul(x_7, factors_7)  # t7: "cpu f32[3, 4]"
    del x_7
    x_8 = t7.softmax(-1)  # x_8: "cpu f32[3, 4]"
    del t7
    t8 = torch.cat([rows, x_8])  # t8: "cpu f32[s0 + 3, 4]"
    del x_8
    t9 = t8.sum(0)  # t9: "cpu f32[4]"
    total.add_(t9)
    del t9
    t10 = torch.div(total, steps + 1)  # t10: "cpu f32[4]"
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
    if not (type(steps) is int):
        raise Mismatch('the sizes must satisfy `type(steps) is int`')
    if not (-9223372036854775808 <= steps + 1 <= 9223372036854775807):
        raise Mismatch('the sizes must satisfy `-9223372036854775808 <= steps + 1 <= 9223372036854775807`')
    t0 = torch.mul(x, factors_0)  # t0: "cpu f32[3, 4]"
    x_1 = t0.softmax(-1)  # x_1: "cpu f32[3, 4]"
    del t0
    t1 = torch.mul(x_1, factors_1)  # t1: "cpu f32[3, 4]"
    del x_1
    x_2 = t1.softmax(-1)  # x_2: "cpu f32[3, 4]"
    del t1
    t2 = torch.mul(x_2, factors_2)  # t2: "cpu f32[3, 4]"
    del x_2
    x_3 = t2.softmax(-1)  # x_3: "cpu f32[3, 4]"
    del t2
    t3 = torch.mul(x_3, factors_3)  # t3: "cpu f32[3, 4]"
    del x_3
    x_4 = t3.softmax(-1)  # x_4: "cpu f32[3, 4]"
    del t3
    t4 = torch.mul(x_4, factors_4)  # t4: "cpu f32[3, 4]"
    del x_4
    x_5 = t4.softmax(-1)  # x_5: "cpu f32[3, 4]"
    del t4
    t5 = torch.mul(x_5, factors_5)  # t5: "cpu f32[3, 4]"
    del x_5
    x_6 = t5.softmax(-1)  # x_6: "cpu f32[3, 4]"
    del t5
    t6 = torch.mul(x_6, factors_6)  # t6: "cpu f32[3, 4]"
    del x_6
    x_7 = t6.softmax(-1)  # x_7: "cpu f32[3, 4]"
    del t6
    t7 = torch.mul(x_7, factors_7)  # t7: "cpu f32[3, 4]"
    del x_7
    x_8 = t7.softmax(-1)  # x_8: "cpu f32[3, 4]"
    del t7
    t8 = torch.cat([rows, x_8])  # t8: "cpu f32[4, 4]"
    del x_8
    t9 = t8.sum(0)  # t9: "cpu f32[4]"
    total.add_(t9)
    del t9
    t10 = torch.div(total, steps + 1)  # t10: "cpu f32[4]"
    _at_state.__dict__['rows'] = t8
    _at_state.__dict__['steps'] = steps + 1
    return t10
