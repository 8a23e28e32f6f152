// RUN: pir-opt %s --unpack-weights | filecheck %s
// RUN: pir-opt %s --unpack-weights=keep=qk | filecheck %s --check-prefix KEPT

%x = pd_op.data() {name = "x"} : tensor<4x8xf32>
%w = pir.parameter() {parameter_name = "qk"} : tensor<8x12xf32>
%y = pd_op.matmul(%x, %w) : tensor<4x12xf32>
%axis = pd_op.full() {value = 1} : tensor<1xi32>
%list = pd_op.split_with_num(%y, %axis) {num = 2} : !pir.list<[tensor<4x6xf32>, tensor<4x6xf32>]>
%q, %k = pir.split(%list) : tensor<4x6xf32>, tensor<4x6xf32>
%z = pd_op.multiply(%q, %k) : tensor<4x6xf32>
pir.shadow_output(%z) {output_name = "z"}

// CHECK: parameter_name = "qk:0"{{.*}} : tensor<8x6xf32>
// CHECK: parameter_name = "qk:6"{{.*}} : tensor<8x6xf32>
// CHECK-COUNT-2: pd_op.matmul
// CHECK-NOT: split
// KEPT: parameter_name = "qk"{{.*}} : tensor<8x12xf32>
// KEPT: pd_op.split_with_num
