#!/usr/bin/env bash
# Runs other projects' own multi-GPU tests, each suite by one plain command.
#   test_suites.sh slice                    a few of PyTorch's tests
#   test_suites.sh torch [PYTEST_ARGUMENT...]
#   test_suites.sh accelerate
set -euo pipefail
suites=$(cd "$(dirname "${BASH_SOURCE[0]}")/../tests/suites" && pwd)
export HF_HUB_OFFLINE=1 HF_DATASETS_OFFLINE=1 HF_UPDATE_DOWNLOAD_COUNTS=0 WANDB_MODE=disabled

torch_tests() {
  cd "$suites"
  BACKEND=nccl WORLD_SIZE=2 manyrank exec --devices 2 -- python -m pytest -q "$@"
}

# The scripts write files where they run. Accelerate's other scripts download models or data.
accelerate_scripts() {
  local name status=0 scripts=accelerate.test_utils.scripts
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  cd "$scratch"
  for name in script sync ops distributed_data_loop ddp_comm_hook merge_weights; do
    echo "test_$name"
    manyrank run -n 2 -m "$scripts.test_$name" >/dev/null || status=1
  done
  echo test_notebook
  # One of its tests makes a rank fail, to see that the launcher ends the other.
  ACCELERATE_NUM_PROCESSES=2 manyrank exec --devices 2 -- python -m pytest -q -p no:cacheprovider \
    --pyargs "$scripts.test_notebook" --manyrank-excuse 'rank-failed@*::test_monitoring' || status=1
  return "$status"
}

case ${1:-} in
  # A skip by exit status, the profiler, DETAIL, and a wait that times out.
  slice)
    names=(all_to_all_group_cuda all_reduce_sum_cuda all_gather_object_default_pg
      monitored_barrier_allreduce_hang)
    torch_tests "${names[@]/#/test_torch_distributed.py::TestNccl::test_}"
    ;;
  # That one test convolves images of 1000 x 1000 pixels, for longer than its own limit on a CPU.
  torch) torch_tests test_torch_distributed.py -k 'not test_ddp_uneven_inputs or stop_iteration' "${@:2}" ;;
  accelerate) accelerate_scripts ;;
  *) echo "Usage: test_suites.sh slice | torch [PYTEST_ARGUMENT...] | accelerate" >&2; exit 2 ;;
esac
