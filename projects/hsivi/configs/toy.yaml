# Five network calls on a toy set, from the teacher that toy_teacher.yaml trains. Its objective
# is that of gaussians.yaml, not the paper's.
_BASE_: gaussians.yaml
HSIVI:
  TEACHER: {NAME: karras, ARGS: {checkpoint: output/hsivi/toy_teacher/model_final.pth}}
  F_LR: 3e-3
SOLVER: {BASE_LR: 2e-4, LR_MULTIPLIERS: {log_gamma: 5}}
DATASETS: {TEST: [{NAME: toy_points, ARGS: {distribution: moons}}]}
