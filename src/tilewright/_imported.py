"""When this process first imported Tilewright. A file of ours that is newer may not be what it runs."""

import time

AT = time.time_ns()
