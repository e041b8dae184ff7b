apiVersion: v2
name: headroom
description: A Bazel remote execution and cache farm for heavy C++ builds
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.33.0-0"
