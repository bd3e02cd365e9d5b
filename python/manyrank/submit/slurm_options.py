"""The options of sbatch and srun, from Slurm 22.05 on, with those of common plugins."""

import re
from collections.abc import Callable, Mapping

from manyrank.submit.grammar import Given, Grammar, OptionError
from manyrank.submit.surroundings import assignments

_COMMON = """
    account,A= acctg-freq= bb= bbf= begin,b= chdir,D= cluster-constraint= clusters,cluster,M=
    comment= consolidate-segments constraint,C= container= container-id= context= contiguous
    core-spec,S= cores-per-socket= cpu-freq= cpus-per-gpu= cpus-per-task,c= deadline= delay-boot=
    dependency,d= distribution,m= error,e= exclude,x= exclusive? export= extra= extra-node-info,B=
    gid= gpu-bind= gpu-freq= gpus,G= gpus-per-node= gpus-per-socket= gpus-per-task= gres=
    gres-flags= hint= hold,H input,i= job-name,J= licenses,L= mail-type= mail-user= mcs-label= mem=
    mem-bind= mem-per-cpu= mem-per-gpu= mem-update= mincpus= network= nice? no-kill,k? nodefile,F=
    nodelist,w= nodes,N= ntasks,n= ntasks-per-core= ntasks-per-gpu= ntasks-per-node,tasks-per-node=
    ntasks-per-socket= ntasks-per-tres= oom-kill-step? open-mode= output,o= overcommit,O
    oversubscribe,s parsable partition,p= power= prefer= priority= profile= propagate? qos,q=
    quiet,Q reboot reservation= resources= resv-ports? runtime= segment= signal= sockets-per-node=
    spread-job spread-segments stepmgr switches= test-only thread-spec= threads-per-core= time,t=
    time-min= tmp= tres-bind= tres-per-task= uid= use-min-nodes verbose,v version,V wckey=
    container-image= container-mounts= container-workdir= container-name= container-save=
    container-env= container-mount-home no-container-mount-home container-remap-root
    no-container-remap-root container-entrypoint no-container-entrypoint container-entrypoint-log
    container-writable container-readonly environment= image= module= volume= nvmps
"""
SBATCH = Grammar(
    f"""{_COMMON} array,a= batch= export-file= external get-user-env? ignore-pbs
    kill-on-invalid-dep= no-requeue requeue? wait,W wait-all-nodes= wrap="""
)
SRUN = Grammar(
    f"""{_COMMON} accel-bind= async bcast? bcast-exclude= compress? cpu-bind,cpu_bind=
    disable-status,X epilog= exact external-launcher? het-group,pack-group= ignore-signals=
    immediate,I? jobid= kill-on-bad-exit,K? label,l mpi= msg-timeout= multi-prog no-allocate,Z
    overlap preserve-env,E prolog= pty? quit-on-interrupt relative,r= send-libs? slurmd-debug=
    task-epilog= task-prolog= threads,T= treewidth= unbuffered,u wait,W= wait-for-children whole
    x11?"""
)


def gpu_count(option: Given | None) -> int | None:
    """--gpus and its kin take a list of [TYPE:]N, and --gres a list with gpu[:TYPE][:N]."""
    if option is None:
        return None
    items = [item.split(":") for item in option.value.replace("gres/", "").split(",")]
    if option.name not in ("gres", "tres-per-task"):
        return sum(option.count(item[-1], least=0) for item in items)
    if option.value == "none":
        return 0
    lasts = [item[-1].rpartition("=")[2] for item in items if re.match(r"gpu(=|$)", item[0])]
    counts = [1 if last[:1].isalpha() else option.count(last, least=0) for last in lasts]
    return sum(counts) if counts else None


def node_range(option: Given) -> tuple[int, int]:
    least, _, most = option.value.partition("-")
    if option.count(most or least) < option.count(least):
        raise OptionError(f"{option} has its larger number first", option.line)
    return int(least), int(most or least)


def exported(options: Mapping[str, Given], notice: Callable[[str], None]) -> dict[str, str]:
    """What --export sets. What it would leave out stays, since the user's environment must."""
    items = options["export"].value.split(",") if "export" in options else ["ALL"]
    if "ALL" not in map(str.upper, items):
        notice(f"{options['export']} would leave out other variables, but all were passed on")
    return assignments(items)
