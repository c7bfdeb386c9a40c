apiVersion: v2
name: saltern
description: An LLM serving cluster with one KV cache across tiers and nodes, as a KubeRay RayService
type: application
version: 0.2.0
appVersion: 0.1.0
kubeVersion: ">=1.28.0-0"
