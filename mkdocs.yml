site_name: tvmops
site_description: An operator compiler on Apache TVM
# The pages then open from a folder too. Search needs a server, such as `mkdocs serve`.
use_directory_urls: false

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

plugins: [search]
hooks: [docs/repository_links.py]
exclude_docs: |
  *.py
  __pycache__/

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

not_in_nav: /repository/

nav:
  - Home: index.md
  - Installing: installation.md
  - Tutorials:
      - Write, check and tune an operator: tutorials/first-operator.md
      - Move from ONNX Runtime: tutorials/from-onnx-runtime.md
      - Ship a library: tutorials/ship-a-library.md
      - Write a schedule or a template: tutorials/schedules-and-templates.md
  - Operators:
      - Writing and running operators: writing-operators.md
      - Gradients and training: gradients.md
      - PyTorch: pytorch.md
      - Sizes chosen at run time: sizes.md
      - Loops, branches and graphs: scopes.md
      - Your own TVM code: tvm.md
      - Checking: checking.md
  - Models:
      - ONNX models: onnx.md
      - ONNX files: onnx-files.md
      - scikit-learn and boosted trees: onnx-classifiers.md
      - Quantised models: low-precision.md
      - Generating text: decoding.md
  - Tuning and deploying:
      - Commands and tuning: tuning.md
      - The tuning log: logs.md
      - Tuning on a cluster: clusters.md
      - Reports: reports.md
      - CUDA: cuda.md
      - Deploying: deploying.md
  - Reference:
      - Glossary: glossary.md
      - The public interface: interface.md
      - Built-in operators: operators.md
      - Supported ONNX operators: onnx-support.md
      - Performance: performance.md
      - Benchmark tables: benchmarks.md
      - Architecture: architecture.md
