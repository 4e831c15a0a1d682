"""The clock over host memory."""

from trunkline.workers.features.kv_offload.slots import NO_SLOT, Slots


def put(slots, names):
    taken = slots.take(len(names))
    slots.name(taken, [name.encode() for name in names])
    slots.release(taken)
    return taken.tolist()


def kept(slots):
    return "".join(name for name in "abcdefghij" if name.encode() in slots)


def test_the_oldest_go_first_but_a_touched_page_is_spared_once():
    slots = Slots(4)
    assert put(slots, "abcd") == [0, 1, 2, 3]
    slots.touch(slots.find([b"a"]))
    assert (put(slots, "ef"), kept(slots)) == ([1, 2], "adef")
    assert (put(slots, "gh"), kept(slots)) == ([3, 0], "efgh")
    assert slots.find([b"h", b"a"]).tolist() == [0, NO_SLOT]


def test_a_held_slot_is_never_taken():
    slots = Slots(3)
    put(slots, "abc")
    slots.hold(slots.find([b"b"]))
    slots.touch(slots.find([b"a", b"c"]))
    for names in ("de", "fg"):
        put(slots, names)
    assert (kept(slots), slots.available) == ("bfg", 2)


def test_reusing_a_stale_slot_keeps_the_pages_new_one():
    slots = Slots(3)
    put(slots, "ab")
    slots.clear()
    put(slots, "a")
    put(slots, "c")
    assert kept(slots) == "ac"
