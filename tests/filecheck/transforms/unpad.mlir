// RUN: pir-opt %s --fuse --unpad="ranks=2 fed" --set-shapes=inputs=live_places_0:2x5 | filecheck %s
// RUN: pir-opt %s --fuse --unpad=ranks=2 | filecheck %s --check-prefix SORTED
// RUN: pir-opt %s --fuse --unpad="ranks=2 fed" --set-shapes=inputs=live_places_0:2x5 --shard-layers=dp=2 --dist-to-dense | filecheck %s --check-prefix DENSE
// RUN: pir-opt %s --fuse --unpad=ranks=2 -o %t
// RUN: pir-check %s %t
// RUN: pir-opt %s --unpad="ranks=2 fed" -o %t
// RUN: pir-check --prove %s %t | filecheck %s --check-prefix PROVED
// RUN: pir-opt %s --unpad="ranks=2 fed live=50 multiple=2" | filecheck %s --check-prefix HALF
// RUN: not pir-opt %s --fuse --unpad=ranks=3 2>&1 | filecheck %s --check-prefix UNEVEN

%x = pd_op.data() {name = "x"} : tensor<4x6x8xf32>
%mask = pd_op.data() {name = "mask"} : tensor<4x6x1xi1>
%w = pir.parameter() {parameter_name = "w"} : tensor<8x3xf32>
%y = pd_op.matmul(%x, %w) : tensor<4x6x3xf32>
%z = pd_op.tanh(%y) : tensor<4x6x3xf32>
%zero = pd_op.full() {value = 0.0} : tensor<f32>
%kept = pd_op.where(%mask, %z, %zero) : tensor<4x6x3xf32>
pir.shadow_output(%kept) {output_name = "kept"}

// Only what the mask keeps is computed, in one row for each rank, and the output is padded again.
// CHECK: name = "live_places_0"{{.*}} : tensor<2x5xi64>
// CHECK: pd_op.matmul{{.*}} : tensor<2x5x3xf32>
// CHECK: pd_op.tanh{{.*}} : tensor<2x5x3xf32>
// CHECK: pd_op.where(%mask{{.*}} : tensor<4x6x3xf32>
// SORTED: pir.live_places({{.*}}) {ranks = 2} : tensor<2x12xi64>
// SORTED: pd_op.matmul{{.*}} : tensor<2x12x3xf32>
// DENSE-NOT: all_
// DENSE: pd_op.matmul{{.*}} : tensor<1x5x3xf32>
// DENSE-NOT: all_
// UNEVEN: 3 ranks do not divide the 4 rows
// PROVED: proved: for every batch, {{.*}} 1 output {{.*}} if the fed places are right
// HALF: pd_op.matmul{{.*}} : tensor<2x6x3xf32>
