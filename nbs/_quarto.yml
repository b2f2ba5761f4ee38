project:
  type: website
  output-dir: _docs

format:
  html:
    theme: cosmo
    toc: true
    html-math-method: mathml # so that a page loads nothing from elsewhere
    from: markdown+gfm_auto_identifiers # the same anchors as on a repository's web pages
    mainfont: system-ui, sans-serif

website:
  title: clagent
  search: true
  sidebar:
    style: floating
    collapse-level: 1
    contents:
      - index.md
      - section: Tutorials
        contents: manual/*.ipynb
      - section: Manual
        contents: manual/*.md
      - section: Source
        contents:
          - clagent.ipynb
          - auto: [cli, api, online, report, speed, benchmark, kg, stream, runs, agents, backends, eval, methods, continual, rl, policy, memory, tools, envs, reading, rdf, config, files, core, experiments]
