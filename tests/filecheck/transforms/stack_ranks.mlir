// RUN: pir-opt %s --stack-ranks=ranks=3 | filecheck %s
// RUN: pir-opt %s --stack-ranks=ranks=2 --shard-layers=dp=2 --dist-to-dense | filecheck %s --check-prefix DENSE

%x = pd_op.data() {name = "x"} : tensor<4x8xf32>
%w = pir.parameter() {parameter_name = "w"} : tensor<8x5xf32>
%y = pd_op.matmul(%x, %w) : tensor<4x5xf32>
%axis = pd_op.full() {value = 0} : tensor<1xi32>
%list = pd_op.split_with_num(%y, %axis) {num = 2} : !pir.list<[tensor<2x5xf32>, tensor<2x5xf32>]>
%chosen, %rejected = pir.split(%list) : tensor<2x5xf32>, tensor<2x5xf32>
%margin = pd_op.subtract(%chosen, %rejected) : tensor<2x5xf32>
pir.shadow_output(%margin) {output_name = "margin"}

// The matmul runs once for all ranks, and each rank's rows are halved by themselves.
// CHECK: name = "x"{{.*}} : tensor<12x8xf32>
// CHECK: pd_op.matmul{{.*}} : tensor<12x5xf32>
// CHECK: pd_op.reshape{{.*}} : tensor<3x4x5xf32>
// CHECK: pir.split{{.*}}tensor<3x2x5xf32>, tensor<3x2x5xf32>
// CHECK: pd_op.subtract{{.*}} : tensor<6x5xf32>
// DENSE-NOT: all_
// DENSE: pd_op.subtract{{.*}} : tensor<2x5xf32>
