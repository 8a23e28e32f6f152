// RUN: pir-opt --check-each %s --split-stages="stages=2 chunks=2" --pipeline="schedule=interleaved micro-batches=2" | filecheck %s
// RUN: pir-opt %s --split-stages="stages=2 chunks=2" | sed '/assign_value_/s/chunk_id = 0/chunk_id = 1/' > %t.mlir
// RUN: not pir-opt %t.mlir --pipeline="schedule=interleaved micro-batches=2" 2>&1 | filecheck %s --check-prefix SWAPPED

// Paddle fills a constant in place. That must happen before the op that reads it.
%x = pd_op.data() {name = "x"} : tensor<8x4xf32>
%c = pd_op.full() {value = 0.0} : tensor<1xf32>
%filled = pd_op.assign_value_(%c) {dtype = "float32", shape = [1], values = [3.0]} : tensor<1xf32>
%0 = pd_op.tanh(%x) : tensor<8x4xf32>
%1 = pd_op.multiply(%0, %filled) : tensor<8x4xf32>
%2 = pd_op.sin(%1) : tensor<8x4xf32>
%3 = pd_op.cos(%2) : tensor<8x4xf32>
pir.shadow_output(%3) {output_name = "y"}

// CHECK: pd_op.assign_value_{{.*}}job = "forward0"
// CHECK: pd_op.multiply{{.*}}job = "forward0"
// SWAPPED: error: the jobs would swap pd_op.multiply and pd_op.assign_value_, which overwrites its operand
