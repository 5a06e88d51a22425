# scripts/package.sh sets the variables. The packages contain no unit: 'toolgate service install' writes it.
name: toolgate
arch: ${PACKAGE_ARCH}
platform: linux
version: ${PACKAGE_VERSION}
version_schema: none
section: net
maintainer: ${PACKAGE_MAINTAINER}
description: |-
  Tool gateway for AI agents
  Toolgate authorizes an agent's tool calls, requests approval when a policy
  requires it, and executes each call once.
umask: 0o022

contents:
  - {src: "${PACKAGE_CONTENT_DIR}/toolgate", dst: /usr/bin/toolgate, expand: true, file_info: {mode: 0o755}}
  - {src: "${PACKAGE_CONTENT_DIR}/share/bash-completion/completions/toolgate", dst: /usr/share/bash-completion/completions/toolgate, expand: true}
  - {src: "${PACKAGE_CONTENT_DIR}/share/fish/vendor_completions.d/toolgate.fish", dst: /usr/share/fish/vendor_completions.d/toolgate.fish, expand: true}
  - {src: "${PACKAGE_CONTENT_DIR}/share/zsh/site-functions/_toolgate", dst: /usr/share/zsh/vendor-completions/_toolgate, expand: true, packager: deb}
  - {src: "${PACKAGE_CONTENT_DIR}/share/zsh/site-functions/_toolgate", dst: /usr/share/zsh/site-functions/_toolgate, expand: true, packager: rpm}
  - {src: "${PACKAGE_CONTENT_DIR}/*.md", dst: /usr/share/doc/toolgate/, expand: true}
  - {src: "${PACKAGE_CONTENT_DIR}/docs", dst: /usr/share/doc/toolgate/docs, expand: true, type: tree}
  # postinstall.sh links it into /etc/apparmor.d only if AppArmor can parse it.
  - {src: deploy/package/apparmor-profile, dst: /usr/share/toolgate/apparmor-profile, packager: deb}

scripts:
  postinstall: deploy/package/postinstall.sh
  preremove: deploy/package/preremove.sh

overrides:
  deb:
    depends: ["postgresql (>= 15)", ca-certificates]
  rpm:
    depends: ["postgresql-server >= 15", "postgresql-contrib >= 15", ca-certificates]

deb:
  compression: zstd
rpm:
  compression: zstd
