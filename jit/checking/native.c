/* Evaluate guards in their order, as the printed prologue would, and give None if one fails. See steps.py.
 *
 * Each call holds a reference to every value that it loads, so a step may run any Python. Between calls, a
 * step remembers only addresses and numbers, and so keeps none of the user's objects alive. */

#include <Python.h>
#include <stdbool.h>
#include <stddef.h>

/* Until Python 3.13, each change to a dict gives it a version that no dict has had before. */
#if PY_VERSION_HEX < 0x030D0000
#define VERSION_WORD(dict) (&((PyDictObject *)(dict))->ma_version_tag)
#else
#define VERSION_WORD(dict) (&(const uint64_t){0})
#endif
#define VERSION_OF(dict) (*VERSION_WORD(dict))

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
    Py_ssize_t constant_count;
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
    step->found = (void *)words;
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

/* A large model's weights push all of these objects out of the caches, on every call. */
static inline __attribute__((always_inline)) void fetch_ahead(const Step *step) {
    const Step *later = step + STEPS_AHEAD;
    __builtin_prefetch(later->found);
    if (later->operation == HAS_LAYOUT) {
        __builtin_prefetch((const void *)((uintptr_t)later->found + 64));
        __builtin_prefetch((const void *)((uintptr_t)later->found + 128));
        __builtin_prefetch((const void *)((uintptr_t)later->found + 191));
    }
    __builtin_prefetch(later + STEPS_AHEAD);
}

/* Gives False if these are the steps of a shortcut, and that does not lead through. */
static PyObject *take_steps(const Run *run, Step *step) {
    for (;; step++) {
        for (; step->operation == SAME_WORD; step++) {
            fetch_ahead(step);
            if (memcmp(step->found, &step->version, sizeof step->version)) return Py_NewRef(Py_False);
        }
        fetch_ahead(step);
        PyObject *a = at(run, step->a), *value;
        int holds;
#define B at(run, step->b)
#define HAS_TYPE_B ((PyObject *)Py_TYPE(a) == B)
        switch (step->operation) {
        case ITEM: value = item(step, a, B); goto store;
        case ATTRIBUTE: value = PyObject_GetAttr(a, B); goto store;
        case INSTANCE_DICT: value = PyObject_GenericGetDict(a, NULL); goto store;
        case CALL: value = call(run, step); goto store;
        case REMEMBERED: run->values[step->target] = Py_NewRef((PyObject *)step->found); continue;
        case SAME_OBJECT: if (a == step->found) continue; return Py_NewRef(Py_False);
        case IS_TRUE: holds = PyObject_IsTrue(a); break;
        case IS_FALSE: holds = is_false(a); break;
        case IS: holds = a == B; break;
        case HAS_ADDRESS: holds = PyLong_AsVoidPtr(B) == a; break;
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

static PyObject *zeros(Py_ssize_t size) {
    PyObject *bytes = PyByteArray_FromStringAndSize(NULL, size);
    if (bytes) memset(PyByteArray_AS_STRING(bytes), 0, size);
    return bytes;
}

static PyObject *make_shortcut(const Run *run, PyObject *memory, Py_ssize_t step_count, Py_ssize_t value_count);

/* The items of a prologue's list. The last is None until there is one. */
enum { STEPS, LISTS, LAYOUTS, CONSTANT_VALUES, VALUE_COUNT, HISTORIES, SHORTCUT };
enum { ARGUMENT_COUNT = 3 };

static void drop_values(const Run *run, Py_ssize_t count) {
    for (Py_ssize_t place = ARGUMENT_COUNT; place < count; place++) Py_CLEAR(run->values[place]);
}

static PyObject *take_all_steps(const Run *run, PyObject *self, Py_ssize_t value_count) {
    PyObject *result = take_steps(run, run->steps);
    if (!result || result == Py_None) return result;
    Py_ssize_t step_count = PyByteArray_GET_SIZE(PyList_GET_ITEM(self, STEPS)) / sizeof(Step) - STEPS_AHEAD;
    PyObject *shortcut = make_shortcut(run, PyList_GET_ITEM(self, HISTORIES), step_count, value_count);
    if (!shortcut || PyList_SetItem(self, SHORTCUT, shortcut)) Py_CLEAR(result);
    return result;
}

static PyObject *prologue(PyObject *self, PyObject *const *arguments, Py_ssize_t count) {
    if (count != ARGUMENT_COUNT) return PyErr_Format(PyExc_TypeError, "a prologue takes 3 arguments, got %zd", count);
    static uint64_t call_count;
    PyObject **parts = PySequence_Fast_ITEMS(self), *constants = parts[CONSTANT_VALUES];
    Py_ssize_t value_count = PyLong_AsSsize_t(parts[VALUE_COUNT]);
    Run run = {
        .steps = (Step *)PyByteArray_AS_STRING(parts[STEPS]),
        .lists = (int32_t *)PyByteArray_AS_STRING(parts[LISTS]),
        .layouts = (Layout *)PyByteArray_AS_STRING(parts[LAYOUTS]),
        .constants_end = PySequence_Fast_ITEMS(constants) + PyTuple_GET_SIZE(constants),
        .constant_count = PyTuple_GET_SIZE(constants),
        .values = PyMem_Calloc(value_count, sizeof(PyObject *)),
        .call = ++call_count,
    };
    if (!run.values) return PyErr_NoMemory();
    memcpy(run.values, arguments, count * sizeof(PyObject *));
    PyObject *shortcut = Py_NewRef(parts[SHORTCUT]); /* which another thread may replace meanwhile */
    PyObject *result = shortcut == Py_None ? Py_NewRef(Py_False) : take_steps(&run, (Step *)PyByteArray_AS_STRING(shortcut));
    Py_DECREF(shortcut);
    if (result == Py_False) {
        Py_DECREF(result);
        drop_values(&run, value_count);
        result = take_all_steps(&run, self, value_count);
    }
    drop_values(&run, value_count);
    PyMem_Free(run.values);
    return result;
}

void set_places(const uint64_t *found) { memcpy(&places, found, sizeof places); }

PyObject *make_prologue(PyObject *steps, PyObject *lists, PyObject *constants, int values, int layouts) {
    static PyMethodDef definition = {"prologue", (PyCFunction)(void (*)(void))prologue, METH_FASTCALL};
    PyObject *self = Py_BuildValue("[OONOiNO]", steps, lists, zeros(layouts * sizeof(Layout)), constants, values, zeros(0), Py_None);
    PyObject *function = self ? PyCFunction_New(&definition, self) : NULL;
    Py_XDECREF(self);
    return function;
}
