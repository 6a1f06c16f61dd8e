/* Find a shorter way through the steps, for calls that meet the same objects as the last ones. Follows native.c.
 *
 * Most steps look into a dict that has not changed, or at what they have found there. The outcome of such a step
 * is *settled* by a few words of memory, such as the dict's version. A *region* is all that is settled from one
 * object, its root, or else from the constants. The shortcut compares a region's words in one go, and then takes
 * the values that other steps need as they are remembered. Any difference sends the call through all the steps.
 *
 * No reference is kept. An address is read only after the words that show its object to be there still, and no
 * Python runs in between. What has differed once is left to its own steps from then on. */

/* For each value, between calls. */
typedef struct {
    PyObject *address;
    uint64_t version;
    bool moves, changes;
} History;

/* For each value, while a shortcut is made. */
typedef struct {
    int32_t region; /* its position among the steps, or 0 for none */
    bool is_settled, is_needed, has_type_word, has_version_word, has_length_word;
    bool is_same; /* the very object, and not just one at its address */
} Note;

/* A region's words come first, and then its values. */
typedef struct { int64_t order; Step step; } Placed;

typedef struct {
    const Run *run;
    const History *histories;
    Note *notes; /* the constants have theirs before the first */
    Placed *placed;
    int32_t count;
} Maker;

enum { CONSTANTS = 1, FIRST_POSITION };

static void place(Maker *maker, int64_t position, Step step) {
    int64_t order = (2 * position + (step.operation == REMEMBERED)) << 30 | maker->count;
    maker->placed[maker->count++] = (Placed){order, step};
}

static void watch(Maker *maker, int32_t value, const void *word) {
    Step step = {.operation = SAME_WORD, .found = (void *)word};
    memcpy(&step.version, word, sizeof step.version);
    place(maker, maker->notes[value].region, step);
}

static void watch_type(Maker *maker, int32_t value) {
    if (!maker->notes[value].has_type_word) watch(maker, value, &at(maker->run, value)->ob_type);
    maker->notes[value].has_type_word = true;
}

/* Whether the value is in a region, which begins here if it has to. */
static bool anchor(Maker *maker, int32_t value, int32_t position) {
    if (!maker->notes[value].region && !maker->histories[value].moves) {
        maker->notes[value].region = position;
        place(maker, position, (Step){.operation = SAME_OBJECT, .a = value, .found = at(maker->run, value)});
        watch_type(maker, value);
    }
    return maker->notes[value].region;
}

static bool watch_version(Maker *maker, const Step *step, int32_t position) {
    PyObject *mapping = at(maker->run, step->a);
    if (!is_unchanged(step, mapping) || maker->histories[step->a].changes) return false;
    if (!anchor(maker, step->a, position)) return false;
    if (!maker->notes[step->a].has_version_word) watch(maker, step->a, VERSION_WORD(mapping));
    return maker->notes[step->a].has_version_word = true;
}

static bool are_together(const Maker *maker, const int32_t *values, int32_t count) {
    int32_t region = maker->notes[values[0]].region;
    for (int32_t i = 1; i < count; i++)
        if (values[i] >= 0 && maker->notes[values[i]].region != region) return false;
    return region;
}

static bool is_immutable(PyObject *value) {
    return PyLong_CheckExact(value) || PyBool_Check(value) || PyUnicode_CheckExact(value) || PyFloat_CheckExact(value);
}

/* Where CPython keeps an attribute of one of its own classes. */
static PyObject **field_of(PyObject *object, PyObject *name) {
    static const struct { PyTypeObject *type; const char *name; size_t offset; } fields[] = {
        {&PyFunction_Type, "__code__", offsetof(PyFunctionObject, func_code)},
        {&PyFunction_Type, "__globals__", offsetof(PyFunctionObject, func_globals)},
        {&PyFunction_Type, "__closure__", offsetof(PyFunctionObject, func_closure)},
        {&PyFunction_Type, "__defaults__", offsetof(PyFunctionObject, func_defaults)},
        {&PyCell_Type, "cell_contents", offsetof(PyCellObject, ob_ref)},
        {&PyType_Type, "__bases__", offsetof(PyTypeObject, tp_bases)},
    };
    for (size_t i = 0; i < Py_ARRAY_LENGTH(fields); i++)
        if (PyObject_TypeCheck(object, fields[i].type) && !PyUnicode_CompareWithASCIIString(name, fields[i].name))
            return (PyObject **)((char *)object + fields[i].offset);
    return NULL;
}

/* Whether the step's result is in this field of its operand, and stays there. */
static bool watch_field(Maker *maker, const Step *step, PyObject **field, int32_t position) {
    if (!field || *field != maker->run->values[step->target] || maker->histories[step->target].moves) return false;
    if (!anchor(maker, step->a, position)) return false;
    watch_type(maker, step->a);
    watch(maker, step->a, field);
    return true;
}

static bool watch_length(Maker *maker, int32_t value) {
    PyObject *sequence = at(maker->run, value);
    if (!maker->notes[value].region || !(PyList_CheckExact(sequence) || PyTuple_CheckExact(sequence))) return false;
    if (maker->histories[value].changes) return false;
    if (maker->notes[value].has_length_word) return true;
    watch_type(maker, value);
    watch(maker, value, &((PyVarObject *)sequence)->ob_size);
    if (PyList_CheckExact(sequence)) watch(maker, value, &((PyListObject *)sequence)->ob_item);
    return maker->notes[value].has_length_word = true;
}

static bool watch_element(Maker *maker, const Step *step, int32_t position) {
    PyObject *sequence = at(maker->run, step->a), *key = at(maker->run, step->b);
    int overflow;
    long index = step->b < 0 && PyLong_CheckExact(key) ? PyLong_AsLongAndOverflow(key, &overflow) : -1;
    if (index < 0 || !watch_length(maker, step->a)) return false;
    return index < Py_SIZE(sequence) && watch_field(maker, step, PySequence_Fast_ITEMS(sequence) + index, position);
}

/* Python may have run since the step passed, so whatever is mutable is looked at again. */
static bool settle(Maker *maker, const Step *step, int32_t position) {
    const Run *run = maker->run;
    const Note *note = maker->notes + step->a;
    PyObject *a = at(run, step->a);
    switch (step->operation) {
    case ITEM:
        if (!is_dict(a)) return watch_element(maker, step, position);
        return step->found == run->values[step->target] && watch_version(maker, step, position);
    case ATTRIBUTE: return note->region && watch_field(maker, step, field_of(a, B), position);
    case INSTANCE_DICT: return watch_field(maker, step, _PyObject_GetDictPtr(a), position);
    case HAS_LENGTH: return step->b < 0 && watch_length(maker, step->a) && has_length(a, B);
    case EQUALS: return note->region && step->b < 0 && a == B && PyTuple_CheckExact(a);
    case LACKS: case LACKS_ALL: case HAS_KEYS: return watch_version(maker, step, position);
    case IS: return are_together(maker, (int32_t[]){step->a, step->b}, 2);
    case HAS_ADDRESS: return note->region && step->b < 0;
    case ARE_DISTINCT: return step->c && are_together(maker, run->lists + step->b, step->c);
    case IS_VALUE:
        if (!note->region || step->b >= 0 || step->c >= 0 || !is_immutable(at(run, step->c))) return false;
        return a == at(run, step->c) || (note->is_same && is_immutable(a));
    case HAS_TYPE:
        if (!note->region || step->b >= 0 || !HAS_TYPE_B) return false;
        if (!(note->is_same && is_dict(a))) watch_type(maker, step->a);
        return true;
    case IS_EMPTY: case IS_FALSE: /* a dict cannot change its class */
        if (!note->is_same || !is_dict(a) || PyDict_GET_SIZE(a) || (step->operation == IS_EMPTY && step->b >= 0)) return false;
        return watch(maker, step->a, &((PyDictObject *)a)->ma_used), true;
    default: return false;
    }
}

static void keep(Maker *maker, const Step *step, int32_t position) {
    bool has_list = step->operation == CALL || step->operation >= ARE_DISTINCT;
    const int32_t *others = has_list ? maker->run->lists + step->b : (int32_t[]){step->b, step->c};
    for (int32_t i = -1; i < (has_list ? step->c : 2); i++) {
        int32_t value = i < 0 ? step->a : others[i];
        Note *note = maker->notes + value;
        if (note->is_settled && !note->is_needed)
            place(maker, note->region, (Step){.operation = REMEMBERED, .target = value, .found = at(maker->run, value)});
        note->is_needed = true;
    }
    place(maker, position, *step);
}

/* Whether an earlier call has been seen too. */
static bool note_differences(const Run *run, History *histories, Py_ssize_t count) {
    bool has_earlier = histories[0].address;
    for (Py_ssize_t place = -run->constant_count; place < count; place++) {
        History *own = histories + place;
        PyObject *value = at(run, place);
        uint64_t version = is_dict(value) ? VERSION_OF(value) : 0;
        if (PyList_CheckExact(value)) version = (uintptr_t)((PyListObject *)value)->ob_item + Py_SIZE(value);
        if (PyTuple_CheckExact(value)) version = Py_SIZE(value);
        own->moves |= has_earlier && own->address != value;
        own->changes |= has_earlier && own->version != version;
        own->address = value, own->version = version;
    }
    return has_earlier;
}

static int compare_places(const void *a, const void *b) {
    return ((const Placed *)a)->order < ((const Placed *)b)->order ? -1 : 1;
}

static PyObject *in_order(Maker *maker) {
    qsort(maker->placed, maker->count, sizeof(Placed), compare_places);
    PyObject *steps = zeros((maker->count + STEPS_AHEAD) * sizeof(Step));
    for (int32_t i = 0; steps && i < maker->count; i++) ((Step *)PyByteArray_AS_STRING(steps))[i] = maker->placed[i].step;
    return steps;
}

/* After all steps have passed, while the run holds their values. Gives None for the first such run. */
static PyObject *make_shortcut(const Run *run, PyObject *memory, Py_ssize_t step_count, Py_ssize_t value_count) {
    Py_ssize_t place_count = run->constant_count + value_count;
    if (!PyByteArray_GET_SIZE(memory)) {
        if (PyByteArray_Resize(memory, place_count * sizeof(History))) return NULL;
        memset(PyByteArray_AS_STRING(memory), 0, place_count * sizeof(History));
    }
    History *histories = (History *)PyByteArray_AS_STRING(memory) + run->constant_count;
    if (!note_differences(run, histories, value_count)) return Py_NewRef(Py_None);
    /* A step becomes at most four, and a value one more. */
    Placed *placed = PyMem_Malloc((4 * step_count + value_count) * sizeof(Placed));
    Note *notes = PyMem_Calloc(place_count, sizeof(Note));
    if (!placed || !notes) return PyMem_Free(placed), PyMem_Free(notes), PyErr_NoMemory();
    Maker maker = {run, histories, notes + run->constant_count, placed};
    for (Py_ssize_t i = 0; i < run->constant_count; i++) notes[i] = (Note){.region = CONSTANTS, .is_same = true};
    for (int32_t i = 0; i < step_count; i++) {
        const Step *step = run->steps + i;
        if (!settle(&maker, step, FIRST_POSITION + i)) keep(&maker, step, FIRST_POSITION + i);
        else if (step->target) {
            bool is_same = step->operation == ITEM && is_dict(at(run, step->a));
            maker.notes[step->target] = (Note){maker.notes[step->a].region, .is_settled = true, .is_same = is_same};
        }
    }
    PyObject *steps = in_order(&maker);
    PyMem_Free(placed), PyMem_Free(notes);
    return steps;
}
