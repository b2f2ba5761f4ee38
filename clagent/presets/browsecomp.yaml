defaults: [agent]
benchmark: {name: browsecomp}
