# Helm 4 takes a post-renderer only as a plugin. This one runs the `aliquot` on your PATH.
apiVersion: v1
type: postrenderer/v1
name: aliquot-convert
version: 0.1.0
runtime: subprocess
runtimeConfig:
  platformCommand:
    - command: aliquot
      args: [convert]
