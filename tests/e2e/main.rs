//! End-to-end tests: the real `headroom` program, driven over gRPC and by real Bazel.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "tests")]
#![allow(clippy::cast_possible_wrap, clippy::cast_possible_truncation, reason = "sizes here are small")]
#![allow(deprecated, reason = "old clients send the old fields")]

mod access;
mod audit;
mod backends;
mod bazel;
mod bounds;
mod chaos;
mod ci_cache;
mod commands;
mod contract;
mod deployment;
mod devices;
mod differential;
mod drain;
mod execution;
mod explain;
mod explanations;
mod facts;
mod failover;
mod harness;
mod host_files;
mod init;
mod inputs;
mod jax;
mod limits;
mod manual;
mod memory;
mod monitoring;
mod outputs;
mod own_tls;
mod ownership;
mod pages;
mod pools;
mod processes;
mod real_platforms;
mod restart;
mod roles;
mod sandbox;
mod sandbox_choice;
mod setup;
mod shared_store;
mod slurm;
mod software;
mod startup;
mod store_faults;
mod structure;
mod tenants;
mod terminal;
mod tls;
mod upgrade;
mod workers;
mod workloads;
