import sys

import pytest

from ampdoctor.model.errors import InputError
from ampdoctor.model.job import Job
from ampdoctor.runner.launchers import gpus_asked_for, with_launcher


def job_of(command):
    target, *arguments = command.split()
    return with_launcher(Job(target=target, arguments=tuple(arguments), python=sys.executable))


@pytest.mark.parametrize(
    ("launch", "gpus"),
    [
        ("torchrun --nproc-per-node 2", 2),
        ("torchrun --standalone --nproc_per_node=8", 8),
        ("python -u -m torch.distributed.run --nnodes 1 --nproc-per-node gpu", 1),
        ("accelerate launch --multi_gpu --num_processes 4 --config_file a.yaml", 4),
        ("deepspeed --include localhost:2,3", 4),
        ("CUDA_VISIBLE_DEVICES=0,1 NCCL_DEBUG=INFO deepspeed", 2),
        ("env A=1 python -W ignore", 1),
    ],
)
def test_the_script_and_its_arguments_are_found(launch, gpus):
    job = job_of(f"{launch} train.py --config other.py --num_gpus 16")
    assert (job.target, job.arguments) == ("train.py", ("--config", "other.py", "--num_gpus", "16"))
    assert gpus_asked_for(job) == gpus


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("torchrun --nproc-per-node 2", "names no script"),
        ("torchrun --no-python run.sh", "hides which script"),
        ("accelerate config", "only `accelerate launch`"),
        ("srun python train.py", "put the check inside"),
        ("python -I train.py", "keep ampdoctor's probe from starting"),
        ("python -c pass", "names no script"),
        ("python -m no_such_module", "finds no module"),
    ],
)
def test_a_command_that_cannot_be_checked(command, complaint):
    with pytest.raises(InputError, match=complaint):
        job_of(command)
