load("@rules_cc//cc:defs.bzl", "cc_binary")

cc_binary(
    name = "tables",
    srcs = glob(["*.cc"]) + ["table.h"],
    copts = [
        "-std=c++17",
        "-fconstexpr-ops-limit=1000000000",
    ],
)
