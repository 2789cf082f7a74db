site_name: Warpsmith
use_directory_urls: false # so that site/index.html works with no server
extra_css: [style.css]
hooks: [scripts/site_hooks.py]
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.tabs, navigation.top, toc.integrate]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            separate_signature: true
            line_length: 88
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            inherited_members: true
            filters: ["!^_", "!^OP$", "!extra_"]
            merge_init_into_class: true
            docstring_section_style: list
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets:
      base_path: [src/warpsmith]
      check_paths: true
  - toc: { permalink: true }
nav:
  - Start:
      - index.md
      - install.md
      - quickstart.md
  - Learn:
      - learn/index.md
      - learn/exercises.md
      - Host code: learn/host.md
      - Memory: learn/memory.md
      - Parallel patterns: learn/patterns.md
      - GEMM on CUDA cores: learn/cuda-cores.md
      - Reductions: learn/reductions.md
      - GEMM on tensor cores: learn/tensor-cores.md
      - Attention: learn/attention.md
      - Attention in the library: learn/attention-kernels.md
      - Convolution: learn/convolution.md
      - Decoding: learn/decoding.md
      - GEMM on Hopper: learn/hopper.md
      - CUTLASS: learn/cutlass.md
      - Ideas:
          - learn/coalescing.md
          - learn/bank-conflicts.md
          - learn/roofline.md
          - learn/occupancy.md
  - Guides:
      - models.md
      - generate.md
      - compile.md
      - gpus.md
      - distributed.md
      - guide.md
      - own-kernels.md
      - other-forms.md
      - tuning.md
  - Ops:
      - gemm.md
      - precision.md
      - ops.md
      - attention.md
      - conv.md
      - moe.md
      - accelerate.md
  - Reference:
      - glossary.md
      - api.md
      - commands.md
      - lab.md
      - kernel-files.md
      - emulator.md
      - fuzzing.md
      - cpp.md
  - Results:
      - benchmarks.md
      - accuracy.md
      - support.md
      - coverage.md
  - Project:
      - architecture.md
      - contributing.md
  - 中文:
      - zh/install.md
      - zh/quickstart.md
      - zh/exercises.md
      - zh/host.md
      - zh/memory.md
      - zh/patterns.md
      - zh/cuda-cores.md
      - zh/tensor-cores.md
      - zh/attention.md
      - zh/hopper.md
      - zh/tuning.md
