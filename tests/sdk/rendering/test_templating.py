import subprocess
import sys


def test_jinja2_is_not_imported_until_page_is_rendered():
    code = "import sys, sdk.jobs.directory, sdk.rendering.html, sdk.reports.writing; print('jinja2' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
