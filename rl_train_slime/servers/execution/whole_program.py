"""The sandbox's side of /execute: runs one program, and tells whether it reached its end."""

import ast
import contextlib
import os
from types import CodeType

from rl_train_slime.rewards.crossing.frames import HungUp, Pipes
from rl_train_slime.rewards.harness import guest, warm_up
from rl_train_slime.rewards.harness.assert_script import AssertScript
from rl_train_slime.rewards.harness.program import UNPARSABLE
from rl_train_slime.rewards.harness.python_tests import PythonTests
from rl_train_slime.sandbox import Host, Serve

ENTRY = f"{__name__}:entry"
_EXITS = ("sys.exit", "exit", "quit", "SystemExit")
_MAIN_GUARD = "__name__ == '__main__'"


def entry(serve: Serve) -> None:
    warm_up.warm_up(lambda label: PythonTests(AssertScript(label)), warm_up.TESTS)
    serve(_judge, guest.main)


def _judge(job: None, host: Host) -> None:
    """An exit status proves nothing, so code after the program's last line says a word that is new for each run."""
    try:
        program = _compile(host.text())
    except UNPARSABLE:
        host.send(False)
        return
    word = os.urandom(16).hex().encode()
    epilogue = compile(f"__import__('posix').write({guest.OUTGOING}, {word!r})", "<end>", "exec")
    (orders_in, orders), (heard, said) = os.pipe(), os.pipe()
    host.start_guest({guest.INCOMING: orders_in, guest.OUTGOING: said})
    try:
        with contextlib.suppress(HungUp):
            Pipes(heard, orders).send_bytes(guest.as_script([program, epilogue]))
        host.send(host.wait_for_guest() == 0 and os.read(heard, len(word)) == word)
    finally:
        os.close(orders)
        os.close(heard)


def _compile(source: str) -> CodeType:
    tree = ast.parse(source)
    ending = tree.body
    while ending and isinstance(last := ending[-1], ast.If) and ast.unparse(last.test) == _MAIN_GUARD:
        ending = last.body
    if ending:
        ending[-1] = ast.copy_location(_without_exit(ending[-1]), ending[-1])
    return compile(ast.fix_missing_locations(tree), "<string>", "exec", dont_inherit=True)


def _without_exit(last: ast.stmt) -> ast.stmt:
    """An exit as the last statement is not early. It becomes a check of the status that it would give."""
    match last:
        case ast.Expr(ast.Call() as call) | ast.Raise(ast.Call() as call):
            called = ast.unparse(call.func)
        case _:
            return last
    if called in _EXITS and len(call.args) < 2:
        return ast.parse(f"assert ({ast.unparse(call.args[0]) if call.args else None}) in (None, 0)").body[0]
    if called == "unittest.main" and all(keyword.arg != "exit" for keyword in call.keywords):
        call.keywords.append(ast.keyword("exit", ast.Constant(False)))
        return ast.parse(f"assert {ast.unparse(call)}.result.wasSuccessful()").body[0]
    return last
