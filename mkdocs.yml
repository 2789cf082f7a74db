site_name: Warpsmith
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets:
      base_path: [src/warpsmith]
      check_paths: true
  - toc: { permalink: true }
nav:
  - Learn:
      - index.md
      - GEMM on CUDA cores: learn/cuda-cores.md
      - GEMM on tensor cores: learn/tensor-cores.md
      - GEMM on Hopper: learn/hopper.md
      - CUTLASS: learn/cutlass.md
      - Memory: learn/memory.md
      - Reductions: learn/reductions.md
      - Attention: learn/attention.md
      - Attention in the library: learn/attention-kernels.md
      - Convolution: learn/convolution.md
  - Ideas:
      - learn/roofline.md
      - learn/coalescing.md
      - learn/bank-conflicts.md
      - learn/occupancy.md
  - Models:
      - models.md
      - accelerate.md
      - distributed.md
  - Lab:
      - guide.md
      - own-kernels.md
      - tuning.md
      - lab.md
  - Reference:
      - gemm.md
      - precision.md
      - ops.md
      - attention.md
      - conv.md
      - moe.md
      - kernel-files.md
      - emulator.md
      - cpp.md
      - benchmarks.md
      - architecture.md
