from kame_agent.phone.keypad import MAX_KEYS, Keypad
from tests.support.processes import until


async def test_an_entry_ends_at_the_hash_key_or_a_pause():
    entries = []
    keypad = Keypad(entries.append, pause_seconds=0.05)
    for key in [*"12#*3", "", "45", "<"]:
        keypad.press(key)
    assert entries == ["[Keypad: 12#]"] and keypad.in_use
    await until(lambda: not keypad.in_use)
    assert entries == ["[Keypad: 12#]", "[Keypad: *3]"]


async def test_a_key_that_is_held_down_makes_entries_of_bounded_length():
    entries = []
    keypad = Keypad(entries.append)
    for _ in range(2 * MAX_KEYS):
        keypad.press("7")
    assert entries == [f"[Keypad: {'7' * MAX_KEYS}]"] * 2
