"""Video diffusion: inflate a pretrained image U-Net, and fine-tune it on clips."""
