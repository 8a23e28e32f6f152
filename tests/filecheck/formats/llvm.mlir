// REQUIRES: mlir-opt
// RUN: pir-opt %examples/mlp.mlir --split-stages --backward --optimizer="lr=0.1234567891 clip=1" --master-weights=dtype=f16 --pipeline=micro-batches=2 --propagate -o %t.step
// RUN: pir-opt %t.step --print-op-generic | mlir-opt --allow-unregistered-dialect | pir-opt | diff - %t.step
// RUN: pir-opt %t.step --zero --dist-to-dense -o %t.dense
// RUN: pir-opt %t.dense --print-op-generic --print-debuginfo | mlir-opt --allow-unregistered-dialect | pir-opt | diff - %t.dense

// What LLVM prints is read back as the same program, before and after lowering.
