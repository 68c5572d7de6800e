"""The wording of Xids, against the actions of NVIDIA's catalogue."""

import pytest

from gpumond.model.xid import APPLICATION_ERRORS, explain_xid, is_only_a_warning


@pytest.mark.parametrize(
    ("codes", "action"),
    [
        ((46, 48, 62, 64, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158), "Reset the GPU"),
        ((8, 11, 25, 32, 39, 68, 69, 80, 126), "Restart the program"),
        (range(144, 151), "If the kernel log calls it fatal, reset the GPU"),
        ((92, 108, 121, 137, 157, 163, 164, 165), "Nothing to do now"),
        ((106, 162), "Nothing to do."),
        ((159,), "If programs use unified memory, reset the GPU"),
        ((79,), "Reboot"),
    ],
)
def test_the_advice_begins_with_the_catalogues_action(codes, action):
    for code in codes:
        assert f". {action}" in explain_xid(code)
        assert is_only_a_warning(code) == action.startswith("Nothing")


def test_only_those_of_the_device_plugin_are_an_applications():
    told = {code for code in range(200) if "an application's error" in explain_xid(code)}
    assert told == APPLICATION_ERRORS == {13, 31, 43, 45, 68, 109}
