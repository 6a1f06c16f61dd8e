/* Read where the tensors in a Python tuple have their memory. The caller holds Python's lock.
 *
 * After a model's weights have passed through the caches, each word here is a miss. So every pointer is
 * followed for all tensors before the next one is, and the misses overlap. */

#define MOST_DIMS 5

static struct {
    i64 items; /* of a tuple */
    i64 implementation, ndim, strides, traits, custom_flags, requires_grad; /* `LayoutPlaces` */
    i64 storage, offset, counter, data, owner, size, version;               /* `MemoryPlaces` */
} at;

void set_places(const i64 *found) { __builtin_memcpy(&at, found, sizeof at); }

static const i64 *follow(const i64 *words, i64 place) { return (const i64 *)words[place]; }
static const i64 *object(const i64 *tuple, i64 i) { return follow(tuple, at.items + i); }
static const i64 *tensor(const i64 *tuple, i64 i) { return follow(object(tuple, i), at.implementation); }

static void fetch(const i64 *tuple, i64 count) {
    for (i64 i = 0; i < count; i++)
        for (i64 word = 0; word < at.traits + 8; word += 8) __builtin_prefetch(tensor(tuple, i) + word);
    for (i64 i = 0; i < count; i++) __builtin_prefetch((const i64 *)tensor(tuple, i)[at.storage] + at.data);
}

/* The address of each first element. Fails if a tensor is not wholly in its storage, or is unusual.
 * `kinds` has two bytes for each: the size of an element, and whether it will be written. */
int find_addresses(const i64 *tuple, i64 count, const unsigned char *kinds, i64 *addresses) {
    fetch(tuple, count);
    for (i64 i = 0; i < count; i++, kinds += 2) {
        const i64 *words = tensor(tuple, i), *storage = follow(words, at.storage);
        if (!storage || words[at.traits] & at.custom_flags || words[at.ndim] > MOST_DIMS) return 1;
        i64 end = words[at.offset] + 1, is_empty = 0;
        for (i64 dim = 0; dim < words[at.ndim]; dim++) {
            end += (words[at.ndim + 1 + dim] - 1) * words[at.strides + dim];
            is_empty |= !words[at.ndim + 1 + dim];
        }
        if (!is_empty && (!storage[at.data] || end * kinds[0] > storage[at.size])) return 1;
        /* Memory with another owner may be shared until its first write, for which torch has to copy it. */
        if (kinds[1] && storage[at.owner] != storage[at.data]) return 1;
        addresses[i] = storage[at.data] + words[at.offset] * kinds[0];
    }
    return 0;
}

/* Four words for each: the object, its storage's address, its offset and its version. */
void find_states(const i64 *tuple, i64 count, i64 *states) {
    fetch(tuple, count);
    for (i64 i = 0; i < count; i++, states += 4) {
        const i64 *words = tensor(tuple, i), *storage = follow(words, at.storage);
        const i64 *counter = follow(words, at.counter);
        states[0] = (i64)object(tuple, i);
        states[1] = storage ? storage[at.data] : 0;
        states[2] = words[at.offset];
        states[3] = counter ? ((const unsigned *)counter)[at.version] : 0;
    }
}
