import subprocess
import sys

ALIQUOT = (sys.executable, "-m", "dra_driver")


def aliquot(*arguments, **options):
    done = subprocess.run([*ALIQUOT, *arguments], capture_output=True, text=True, **options)
    assert "Traceback" not in done.stderr, done.stderr
    return done
