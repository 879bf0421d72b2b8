"""For each line of input, runs a Python command in a fork that has made the slow imports."""

import gc
import json
import os
import runpy
import sys

import torch._dynamo
import torch.distributed.run

import paceline.api.joining
import paceline.launcher.engines.enlisting
from benchmarks import network


def run(words, folder, output, environment, namespace):
    os.setsid()
    torch.seed()  # as in a new process
    if namespace:
        network.enter(namespace)
    os.chdir(folder)
    os.environ.update(environment)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for fd in (1, 2):
        os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND), fd)
    sys.argv, sys.orig_argv = words, [sys.executable, *words]
    if words[0] == "torchrun":
        torch.distributed.run.main()
    else:
        paceline.launcher.engines.prepare()  # as its import would
        runpy.run_path(words[0], run_name="__main__")


gc.freeze()  # or each fork would copy all that at its exit
for line in sys.stdin:
    order = json.loads(line)
    if (waiter := os.fork()) == 0:
        if (pid := os.fork()) == 0:
            run(*order[1:])
            sys.exit()
        print(pid, flush=True)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        with open(order[0], "w") as file:
            file.write(f"{status}\n")
        os._exit(0)
