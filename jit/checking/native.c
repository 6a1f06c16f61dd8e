/* Evaluate guards in their order, as the printed prologue would, and give None if one fails. See steps.py.
 *
 * Each call holds a reference to every value that it loads, so a step may run any Python. Between calls, a
 * step remembers only addresses and numbers, and so keeps none of the user's objects alive. */

#include <Python.h>
#include <stdbool.h>

/* Until Python 3.13, each change to a dict gives it a version that no dict has had before. */
#if PY_VERSION_HEX < 0x030D0000
#define VERSION_OF(dict) (((PyDictObject *)(dict))->ma_version_tag)
#else
#define VERSION_OF(dict) 0
#endif

#define MOST_DIMS 5
#define STEPS_AHEAD 24 /* as in steps.py */

typedef struct {
    uint8_t operation;
    int32_t target;    /* where a value goes */
    int32_t a, b, c;   /* places, or in b and c the start and the length of a list of them */
    void *found;       /* last time. It may be gone by now, unless it is in a dict whose `version` holds. */
    uint64_t version;  /* of that dict, when the step last succeeded */
} Step;

typedef struct {
    uint64_t call; /* the one that it passed in, if what it was compared with varies */
    uint64_t traits, keys, requires_grad, ndim, sizes[MOST_DIMS], strides[MOST_DIMS];
} Layout;

typedef struct {
    Step *steps;
    const int32_t *lists;
    Layout *layouts;
    PyObject **constants_end, **values;
    uint64_t call;
} Run;

static struct {
    uint64_t implementation, ndim, strides, traits, custom_flags;
    bool (*requires_grad)(const void *);
} places; /* `LayoutPlaces`, or zeros if they are unknown */

static inline PyObject *at(const Run *run, int32_t place) {
    return (place < 0 ? run->constants_end : run->values)[place];
}

/* Takes over the reference. As in all tests here, -1 means that an exception has been raised. */
static int truth_of(PyObject *answer) {
    int truth = answer ? PyObject_IsTrue(answer) : -1;
    Py_XDECREF(answer);
    return truth;
}

/* ----- Dicts */

static inline int is_dict(PyObject *value) { return PyDict_CheckExact(value) || PyODict_CheckExact(value); }

/* Zero if the answer for this key cannot be remembered. */
static inline uint64_t version_for(const Step *step, PyObject *mapping, PyObject *key) {
    return is_dict(mapping) && step->b < 0 && PyUnicode_CheckExact(key) ? VERSION_OF(mapping) : 0;
}

static inline int is_unchanged(const Step *step, PyObject *mapping) {
    return step->version && is_dict(mapping) && VERSION_OF(mapping) == step->version;
}

static inline PyObject *item(Step *step, PyObject *container, PyObject *key) {
    if (is_unchanged(step, container)) return Py_NewRef((PyObject *)step->found);
    uint64_t version = version_for(step, container, key);
    PyObject *value = PyObject_GetItem(container, key);
    step->version = value ? version : 0;
    step->found = value;
    return value;
}

static inline int lacks(Step *step, PyObject *mapping, PyObject *key) {
    if (is_unchanged(step, mapping)) return 1;
    uint64_t version = version_for(step, mapping, key);
    int has = PySequence_Contains(mapping, key);
    step->version = has ? 0 : version;
    return has < 0 ? -1 : !has;
}

static inline int lacks_all(Step *step, PyObject *mapping, PyObject *names) {
    if (is_unchanged(step, mapping)) return 1;
    uint64_t version = version_for(step, mapping, PyTuple_GET_ITEM(names, 0));
    int has = 0;
    for (Py_ssize_t i = 0; !has && i < PyTuple_GET_SIZE(names); i++)
        has = PySequence_Contains(mapping, PyTuple_GET_ITEM(names, i));
    step->version = has ? 0 : version;
    return has < 0 ? -1 : !has;
}

/* An OrderedDict can change its order and keep its version. */
static inline int has_keys(Step *step, PyObject *mapping, PyObject *names) {
    if (is_unchanged(step, mapping)) return 1;
    uint64_t version = PyDict_CheckExact(mapping) && step->b < 0 ? VERSION_OF(mapping) : 0;
    PyObject *keys = PySequence_Tuple(mapping);
    int holds = keys ? PyObject_RichCompareBool(keys, names, Py_EQ) : -1;
    Py_XDECREF(keys);
    step->version = holds > 0 ? version : 0;
    return holds;
}

static inline int is_false(PyObject *value) {
    return is_dict(value) ? !PyDict_GET_SIZE(value) : PyObject_Not(value);
}

/* ----- Steps with lists of operands */

static PyObject *gather(const Run *run, const Step *step) {
    PyObject *tuple = PyTuple_New(step->c);
    for (int32_t i = 0; tuple && i < step->c; i++)
        PyTuple_SET_ITEM(tuple, i, Py_NewRef(at(run, run->lists[step->b + i])));
    return tuple;
}

static PyObject *call(const Run *run, const Step *step) {
    PyObject *operands = gather(run, step);
    PyObject *result = operands ? PyObject_Call(at(run, step->a), operands, NULL) : NULL;
    Py_XDECREF(operands);
    return result;
}

static int are_distinct(const Run *run, const Step *step) {
    size_t size = 4 * (size_t)step->c;
    PyObject **table = PyMem_Calloc(size, sizeof *table);
    if (!table) return PyErr_NoMemory(), -1;
    int is_new = 1;
    for (int32_t i = 0; is_new && i < step->c; i++) {
        PyObject *value = at(run, run->lists[step->b + i]);
        size_t slot = ((uint64_t)(uintptr_t)value * 0x9E3779B97F4A7C15u >> 32) * size >> 32;
        while (table[slot] && table[slot] != value) slot = slot + 1 < size ? slot + 1 : 0;
        is_new = !table[slot];
        table[slot] = value;
    }
    PyMem_Free(table);
    return is_new;
}

/* ----- Tensors. An earlier guard has checked the class. */

/* Leaves `keys` zero if the layout is not all in these words. */
static inline void read_layout(PyObject *tensor, Layout *layout, Step *step) {
    const uint64_t *words = places.implementation ? ((uint64_t **)tensor)[places.implementation] : NULL;
    if (!words || words[places.traits] & places.custom_flags || words[places.ndim] > MOST_DIMS) return;
    step->found = (void *)(words + places.ndim);
    layout->traits = words[places.traits];
    layout->keys = words[places.traits + 1];
    layout->requires_grad = places.requires_grad(words);
    layout->ndim = words[places.ndim];
    for (uint64_t dim = 0; dim < layout->ndim; dim++) {
        layout->sizes[dim] = words[places.ndim + 1 + dim];
        layout->strides[dim] = words[places.strides + dim];
    }
}

static inline int are_alike(const Layout *a, const Layout *b) { return a->keys && !memcmp(a, b, sizeof *a); }

/* The tensor is the first operand of the guards' function. After its operands come the number of the layout
 * that last passed those guards, and whether that only counts within a call. */
static int has_layout(const Run *run, Step *step) {
    const int32_t *operands = run->lists + step->b, *notes = operands + step->c;
    Layout before = {.call = notes[1] ? run->call : 0}, *passed = run->layouts + notes[0];
    read_layout(at(run, operands[0]), &before, step);
    if (are_alike(&before, passed)) return 1;
    int holds = truth_of(call(run, step));
    Layout after = {.call = before.call}; /* another thread may have changed the tensor meanwhile */
    read_layout(at(run, operands[0]), &after, step);
    if (holds > 0 && are_alike(&before, &after)) *passed = after;
    return holds;
}

/* ----- The loop */

static inline int has_length(PyObject *value, PyObject *expected) {
    Py_ssize_t length = PyObject_Length(value);
    return length < 0 ? -1 : length == PyLong_AsSsize_t(expected);
}

static PyObject *take_steps(const Run *run) {
    for (Step *step = run->steps;; step++) {
        /* A large model's weights push all of these objects out of the caches, on every call. */
        __builtin_prefetch(step[STEPS_AHEAD].found);
        __builtin_prefetch((const void *)((uintptr_t)step[STEPS_AHEAD].found + 64));
        PyObject *a = at(run, step->a), *value;
        int holds;
#define B at(run, step->b)
#define HAS_TYPE_B ((PyObject *)Py_TYPE(a) == B)
        switch (step->operation) {
        case ITEM: value = item(step, a, B); goto store;
        case ATTRIBUTE: value = PyObject_GetAttr(a, B); goto store;
        case INSTANCE_DICT: value = PyObject_GenericGetDict(a, NULL); goto store;
        case CALL: value = call(run, step); goto store;
        case IS_TRUE: holds = PyObject_IsTrue(a); break;
        case IS_FALSE: holds = is_false(a); break;
        case IS: holds = a == B; break;
        case EQUALS: holds = truth_of(PyObject_RichCompare(a, B, Py_EQ)); break;
        case HAS_TYPE: holds = HAS_TYPE_B; break;
        case IS_EMPTY: holds = HAS_TYPE_B ? is_false(a) : 0; break;
        case IS_VALUE: holds = HAS_TYPE_B ? PyObject_RichCompareBool(a, at(run, step->c), Py_EQ) : 0; break;
        case HAS_LENGTH: holds = has_length(a, B); break;
        case HAS_KEYS: holds = has_keys(step, a, B); break;
        case LACKS: holds = lacks(step, a, B); break;
        case LACKS_ALL: holds = lacks_all(step, a, B); break;
        case ARE_DISTINCT: holds = are_distinct(run, step); break;
        case HAS_LAYOUT: holds = has_layout(run, step); break;
        default: return gather(run, step);
        }
        if (holds <= 0) return holds ? NULL : Py_NewRef(Py_None);
        continue;
    store:
        if (!value) return NULL;
        run->values[step->target] = value;
        if (step->operation != ITEM) step->found = value;
    }
}

/* `self` is a tuple of the steps, the lists, the layouts, the constants and the number of values. */
static PyObject *prologue(PyObject *self, PyObject *const *arguments, Py_ssize_t count) {
    if (count != 3) return PyErr_Format(PyExc_TypeError, "a prologue takes 3 arguments, got %zd", count);
    static uint64_t call_count;
    PyObject **parts = PySequence_Fast_ITEMS(self);
    Py_ssize_t value_count = PyLong_AsSsize_t(parts[4]);
    Run run = {
        .steps = (Step *)PyByteArray_AS_STRING(parts[0]),
        .lists = (int32_t *)PyByteArray_AS_STRING(parts[1]),
        .layouts = (Layout *)PyByteArray_AS_STRING(parts[2]),
        .constants_end = PySequence_Fast_ITEMS(parts[3]) + PyTuple_GET_SIZE(parts[3]),
        .values = PyMem_Calloc(value_count, sizeof(PyObject *)),
        .call = ++call_count,
    };
    if (!run.values) return PyErr_NoMemory();
    memcpy(run.values, arguments, count * sizeof(PyObject *));
    PyObject *result = take_steps(&run);
    for (Py_ssize_t place = count; place < value_count; place++) Py_XDECREF(run.values[place]);
    PyMem_Free(run.values);
    return result;
}

static PyObject *zeros(Py_ssize_t size) {
    PyObject *bytes = PyByteArray_FromStringAndSize(NULL, size);
    if (bytes) memset(PyByteArray_AS_STRING(bytes), 0, size);
    return bytes;
}

void set_places(const uint64_t *found) { memcpy(&places, found, sizeof places); }

PyObject *make_prologue(PyObject *steps, PyObject *lists, PyObject *constants, int values, int layouts) {
    static PyMethodDef definition = {"prologue", (PyCFunction)(void (*)(void))prologue, METH_FASTCALL};
    PyObject *self = Py_BuildValue("OONOi", steps, lists, zeros(layouts * sizeof(Layout)), constants, values);
    PyObject *function = self ? PyCFunction_New(&definition, self) : NULL;
    Py_XDECREF(self);
    return function;
}
