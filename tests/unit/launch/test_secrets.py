"""What is masked in a command line, and what must stay readable."""

import shlex

import pytest

from nvtop_py.model.secrets import without_secrets

CANARY = "Canary7Qx9Zr2Lm4Vb8Nc1Kd5Hf3Jt6W"
WITH_SECRETS = [
    "app --token X",
    "app --api-key=X",
    "app --wandb-key X",
    "app --auth X",
    "app --apiKey X",
    "app --password 'two words X'",
    "app '--password=two words X'",
    "app --token -X",
    "app --key X",
    "app logger.wandb.key=X",
    "env WANDB_KEY=X app",
    "env PGPASSWORD=X app",
    "env AWS_SECRET_ACCESS_KEY=a/b+X app",
    "env HF_TOKEN_READ=X app",
    "mpiexec -genv HF_TOKEN X app",
    "mpirun -x HF_TOKEN=X app",
    "srun --export=ALL,HF_TOKEN=X app",
    "docker run --env=NGC_API_KEY=X image app",
    "docker login -u ada -p X app",
    "sshpass -p X app",
    "wandb login X",
    "curl -H 'Authorization: Bearer X' app",
    "curl -H 'Authorization: Basic X' app",
    "curl -H X-Api-Key:X app",
    "curl -u ada:X app",
    "app --header 'Bearer X'",
    "app postgres://ada:p@X@db/runs",
    "app 'https://store/data?sv=2&sig=X'",
    "app 'https://store/data?access_token=X&part=1'",
    """app --config '{"lr": 1, "api_key": "two words X"}'""",
    "app hf_X",
    "app sk-X",
]


@pytest.mark.parametrize("shells", [0, 1, 2])
@pytest.mark.parametrize("line", WITH_SECRETS)
def test_a_secret_is_masked_at_any_depth_of_scripts(line, shells):
    command = shlex.split(line.replace("X-Api", "x-Api").replace("X", CANARY))
    for _ in range(shells):
        command = ["bash", "-c", f"cd /data && {shlex.join(command)}"]
    masked = without_secrets(command)
    assert CANARY[:8] not in " ".join(masked)
    assert len(masked) == len(command) and masked[0] == command[0]
    assert without_secrets(masked) == masked


def test_only_the_secret_of_a_script_is_masked():
    script = "HF_TOKEN={} python train.py --auth {} --lr 3; echo done"
    assert without_secrets(["sh", "-c", script.format("abc", "'d e'")])[2] == script.format("***", "***")


@pytest.mark.parametrize(
    "line",
    [
        "mpirun -x HF_TOKEN ./app",
        "docker run -e WANDB_API_KEY -v /run/secret:/secret --user 1000:1000 -p 80:80 image",
        "train.py --eos-token '</s>' --max-new-tokens 9 --token-file /etc/token --sort-key loss",
        "train.py --moe-token-dispatcher-type alltoall --bypass cache --no-auth data.csv",
        "env TOKENIZERS_PARALLELISM=false PWD=/data HF_TOKEN_PATH=/etc/token python hf_train.py",
        "git checkout 9fceb02d0ae598e95dc970b74767f19372d61af8",
        "app '' https://example.org/a@b",
    ],
)
def test_ordinary_command_lines_stay_as_they_are(line):
    assert without_secrets(shlex.split(line)) == tuple(shlex.split(line))
