// RUN: pir-opt %s --unpad=ranks=2 --check-each -o %t
// RUN: filecheck %s < %t
// RUN: pir-check --prove %s %t

%x = pd_op.data() {name = "x"} : tensor<4x6x2x8xf32>
%memory = pd_op.data() {name = "memory"} : tensor<4x5x2x8xf32>
%mask = pd_op.data() {name = "mask"} : tensor<4x6x1x1xi1>
%keys = pd_op.data() {name = "keys"} : tensor<4x1x1x6xi1>
%remembered = pd_op.data() {name = "remembered"} : tensor<4x1x1x5xi1>
%w = pir.parameter() {parameter_name = "w"} : tensor<8x8xf32>
%zero = pd_op.full() {value = 0.0} : tensor<f32>
%none = pir.null() : none
%q = pd_op.matmul(%x, %w) : tensor<4x6x2x8xf32>
%own, %0, %1, %2 = pd_op.flash_attn(%q, %q, %q, %none, %keys) {causal = true, window_size_left = 2} : tensor<4x6x2x8xf32>, none, tensor<4x2x6xf32>, tensor<2xi64>
%k = pd_op.matmul(%memory, %w) : tensor<4x5x2x8xf32>
%cross, %3, %4, %5 = pd_op.flash_attn(%own, %k, %k, %none, %remembered) : tensor<4x6x2x8xf32>, none, tensor<4x2x6xf32>, tensor<2xi64>
%banded, %6, %7, %8 = pd_op.flash_attn(%cross, %k, %k, %none, %remembered) {causal = true} : tensor<4x6x2x8xf32>, none, tensor<4x2x6xf32>, tensor<2xi64>
%kept = pd_op.where(%mask, %banded, %zero) : tensor<4x6x2x8xf32>
pir.shadow_output(%kept) {output_name = "kept"}

// CHECK: pir.attended_positions(%{{.*}}, %keys) {causal = true}
// CHECK: [[OWN:%[0-9]+]] = pir.segments({{.*}}%keys{{.*}} : tensor<2x1x2x12xi64>
// CHECK-NEXT: pd_op.flash_attn({{.*}}[[OWN]]) {causal = true, sequences = 2, window_size_left = 2} : tensor<2x12x2x8xf32>
// CHECK: pd_op.matmul{{.*}} : tensor<2x10x2x8xf32>
// CHECK: [[CROSS:%[0-9]+]] = pir.segments({{.*}}%remembered{{.*}} : tensor<2x1x2x22xi64>
// CHECK-NEXT: pd_op.flash_attn({{.*}}[[CROSS]]) {query_offset = 0, sequences = 2} : tensor<2x12x2x8xf32>

// Between two sequences, slots do not keep the distances that a band counts.
// CHECK: pd_op.flash_attn({{.*}}%remembered) {causal = true} : tensor<4x6x2x8xf32>
