"""These run under `make test-null-gpu`. They show what is launched, captured and waited for, and no value."""

import null_gpu

collect_ignore_glob = [] if null_gpu.IS_ACTIVE else ["test_*.py"]
