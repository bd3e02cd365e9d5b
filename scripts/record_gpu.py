"""Records a real GPU, from a bare checkout, as docs/recordings.md describes."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "python"))

from manyrank.gpu import recorder

if __name__ == "__main__":
    sys.exit(recorder.main())
