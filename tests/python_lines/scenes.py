"""Compares the probe with Python's own view. It runs on any interpreter, with the probe's path."""

import ctypes
import os
import sys
import threading

released, held = ctypes.CDLL(sys.argv[1]), ctypes.PyDLL(sys.argv[1])
released.site_text.restype = held.site_text.restype = ctypes.c_char_p


def here():
    frame = sys._getframe(1)
    return f"{frame.f_code.co_filename}\t{frame.f_lineno}\t{frame.f_code.co_qualname}"


def same(found, expected):
    assert found.decode() == expected, (found, expected)


def evaluate(source, file):
    return eval(compile(source, file, "eval"), {"ask": released.site_text})


class Model:
    def forward(self):
        for _ in range(200):  # long enough for the interpreter to specialise
            same(released.site_text(), here())
            same(held.site_text(), here())

    def batches(self):
        yield
        yield released.site_text(), here()


same(released.site_text(), here())
Model().forward()
same(*list(Model().batches())[1])

# Jumps in the line table, forwards and backwards, short and long.
for gap in (0, 1, 2, 3, 40, 5000):
    same(evaluate("(id,\n" + "\n" * gap + "ask())[1]", "gap.py"), f"gap.py\t{gap + 2}\t<module>")
    same(evaluate("(ask() if" + "\n" * gap + " id else 0)", "gap.py"), "gap.py\t1\t<module>")

for name in ("é.py", "模型.py", "🌊.py", "\x1b[2J<b>.py"):
    same(evaluate("ask()", name), f"{name}\t1\t<module>")
same(evaluate("ask()", "a\tb\n\udcff.py"), "a\ufffdb\ufffd\ufffd.py\t1\t<module>")
same(evaluate("ask()", "模" * 5000 + "end.py"), "模" * 131 + "end.py\t1\t<module>")

for library in ("/env/site-packages/torch/nn.py", "/模/lib/python3.99/json.py", "<frozen os>"):
    layer = evaluate("lambda: list(map(lambda _: ask(), [0]))[0]", library)
    same(layer(), f"{here()}\n{library}\t1\t<lambda>.<locals>.<lambda>")


def on_a_thread():
    seen.append((released.site_text(), here()))
    seen.append((layer(), f"{here()}\n{library}\t1\t<lambda>.<locals>.<lambda>"))


seen = []
threads = [threading.Thread(target=on_a_thread) for _ in range(8)]
before = released.definition_count()
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
assert (len(seen), released.definition_count() - before) == (16, 2)
for pair in seen:
    same(*pair)

if (child := os.fork()) == 0:
    released.forget()
    os._exit(released.site_number())
assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


def descend(depth):
    """Deep enough to need more chunks of the frame stack, which the exit unmaps."""
    if depth:
        return descend(depth - 1)
    arrived.wait()
    return released.ask_for_ever()


arrived = threading.Barrier(4)
for _ in range(3):
    threading.Thread(target=descend, args=(500,), daemon=True).start()
arrived.wait()
print("agreed")
