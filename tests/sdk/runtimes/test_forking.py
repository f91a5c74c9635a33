import subprocess
import sys

FORK_AND_EXIT = """
import os, signal, sys
import sdk
explainer = sdk.Explainer(sys.argv[1], "cpu", threads=4, runtime="onnxruntime-cpu")
expected = explainer.explain(sys.argv[2]).to_dict()
for closes in (False, True):
    if os.fork() == 0:
        signal.alarm(20)
        assert explainer.explain(sys.argv[2]).to_dict() == expected
        if closes:
            explainer.close()
        sys.exit(0)
    assert os.wait()[1] == 0
"""


def test_forked_child_uses_explainer_and_exits(side_file, toy_images):
    subprocess.run([sys.executable, "-c", FORK_AND_EXIT, side_file, toy_images[0]], check=True)
