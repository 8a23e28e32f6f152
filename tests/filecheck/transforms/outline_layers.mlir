// RUN: OPT --dist-to-dense --outline-layers | filecheck %s
// RUN: pir-opt %s --outline-layers | pir-opt --print-op-generic | pir-opt | filecheck %s
// RUN: pir-opt %s --dist-to-dense | sort > %t && pir-opt %s --outline-layers | pir-opt --inline | sort | diff %t -
// RUN: pir-opt %s --outline-layers -o %t.outlined && pir-check --prove %s %t.outlined && pir-report %t.outlined

// Two kinds of layer take turns.
#mesh = #dist.mesh<[tp = 2]>
%h0 = pd_op.data() {name = "x"} : !dist.tensor<4x8xf32, #mesh, [shard(1)]>
%w0 = pir.parameter() {parameter_name = "w0"} : !dist.tensor<8x8xf32, #mesh, [shard(0)]>
%p0 = pd_op.matmul(%h0, %w0) {struct_name = "/block_0/"} : tensor<4x8xf32>
%h1 = pd_op.tanh(%p0) {struct_name = "/block_0/"} : tensor<4x8xf32>
%w1 = pir.parameter() {parameter_name = "w1"} : !dist.tensor<8x8xf32, #mesh, [shard(0)]>
%p1 = pd_op.matmul(%h1, %w1) {struct_name = "/block_1/"} : tensor<4x8xf32>
%h2 = pd_op.sin(%p1) {struct_name = "/block_1/"} : tensor<4x8xf32>
%w2 = pir.parameter() {parameter_name = "w2"} : !dist.tensor<8x8xf32, #mesh, [shard(0)]>
%p2 = pd_op.matmul(%h2, %w2) {struct_name = "/block_2/"} : tensor<4x8xf32>
%h3 = pd_op.tanh(%p2) {struct_name = "/block_2/"} : tensor<4x8xf32>
%w3 = pir.parameter() {parameter_name = "w3"} : !dist.tensor<8x8xf32, #mesh, [shard(0)]>
%p3 = pd_op.matmul(%h3, %w3) {struct_name = "/block_3/"} : tensor<4x8xf32>
%h4 = pd_op.sin(%p3) {struct_name = "/block_3/"} : tensor<4x8xf32>
%w4 = pir.parameter() {parameter_name = "w4"} : !dist.tensor<8x8xf32, #mesh, [shard(0)]>
%p4 = pd_op.matmul(%h4, %w4) {struct_name = "/block_4/"} : tensor<4x8xf32>
%h5 = pd_op.tanh(%p4) {struct_name = "/block_4/"} : tensor<4x8xf32>
pir.shadow_output(%h5) {output_name = "y"}

// CHECK:      func.func private @[[EVEN:block_forward]](%arg0: tensor<4x4xf32>, %arg1: tensor<4x8xf32>)
// CHECK-NEXT:   pd_op.matmul(%arg0, %arg1) {{.*}}struct_name = @struct_name_0}
// CHECK:        pd_op.tanh({{.*}}
// CHECK-NEXT:   func.return
// CHECK:      func.func private @[[ODD:block_forward_1]](
// CHECK:        pd_op.sin
// CHECK:      func.call @[[EVEN]](%x, %w0) {{.*}}struct_name_0 = "/block_0/"}
// CHECK:      func.call @[[ODD]]({{.*}}struct_name_0 = "/block_1/"}
// CHECK:      func.call @[[EVEN]]({{.*}}struct_name_0 = "/block_2/"}
// CHECK:      func.call @[[ODD]]({{.*}}struct_name_0 = "/block_3/"}
