"""A benchmark worker that misbehaves on cue."""

import sys


def scripted_work(job, runner):
    if job.contender != "hangs":
        runner.send("warm")
    runner.recv()
    for row in job.rows:
        runner.send({"row": row})
        if job.contender == "crashes":
            sys.exit(3)
