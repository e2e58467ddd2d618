# A diffusion transformer on Fashion-MNIST, conditioned on class names as text. A pretrained text
# encoder reads the names.
_BASE_: fashion_mnist.yaml
MODEL:
  NAME: diffusion_transformer
  ARGS: {patch_size: 4, width: 96, depth: 3, head_width: 32, mapping_width: 64}
DIFFUSION: {CLASS_CONDITIONAL: false, ENCODER: text}
SOLVER: {BASE_LR: 2e-3}
