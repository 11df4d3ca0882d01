import pytest

import berth


def test_secrets_are_given_again_after_a_park(sandboxes):
    sandbox = sandboxes.create(variables={"PLAIN": "kept"}, secrets={"TOKEN": "one"})
    assert sandbox.exec("echo $PLAIN $TOKEN").stdout == "kept one\n"
    sandbox.park()
    with pytest.raises(berth.Error, match="secrets"):
        sandbox.exec("true")
    sandbox.wake(secrets={"TOKEN": "two"})
    assert sandbox.exec("echo $PLAIN $TOKEN").stdout == "kept two\n"
    sandbox.delete()
