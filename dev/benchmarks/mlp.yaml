# A trial of the table's sweep.
PLUGINS: [dev.benchmarks.plugin]
TASK: supervised
MODEL: bench_mlp
DATASETS: {TRAIN: bench_rows}
SOLVER: {OPTIMIZER: adamw, IMS_PER_BATCH: 64}
