// RUN: pir-opt %s --float8 --backward --optimizer --recompute="segments=*layer_*" -o %t
// RUN: pir-opt --check-each %t --quantize-once | filecheck %s
// RUN: pir-opt %t --quantize-once --gradient-merge=steps=2 | pir-opt --check-each --dist-to-dense --tune-for-torch | filecheck %s --check-prefix TUNED

#mesh = #dist.mesh<[dp = 2]>
%x = pd_op.data() {name = "x"} : !dist.tensor<32x16xf32, #mesh, [shard(0)]>
%a = pir.parameter() {parameter_name = "a"} : !dist.tensor<16x32xf32, #mesh, [replicate]>
%b = pir.parameter() {parameter_name = "b"} : !dist.tensor<32x48xf32, #mesh, [replicate]>
%head = pir.parameter() {parameter_name = "head"} : !dist.tensor<48x16xf32, #mesh, [replicate]>
%0 = pd_op.matmul(%x, %a) {struct_name = "/layer_0/"} : tensor<32x32xf32>
%1 = pd_op.tanh(%0) {struct_name = "/layer_0/"} : tensor<32x32xf32>
%2 = pd_op.matmul(%1, %b) {struct_name = "/layer_1/"} : tensor<32x48xf32>
%3 = pd_op.tanh(%2) {struct_name = "/layer_1/"} : tensor<32x48xf32>
%4 = pd_op.matmul(%3, %head) : tensor<32x16xf32>
%5 = pd_op.squared_l2_norm(%4) : tensor<1xf32>
pir.shadow_output(%5) {output_name = "loss"}

// The weights come first. What is recomputed takes them from there, and quantizes only its inputs again.
// CHECK:      pir.float8_scale(%a) {{.*}}per_update = true
// CHECK-NEXT: pir.float8_scale(%b) {{.*}}per_update = true
// CHECK-NEXT: pir.quantize(%a, {{.*}}per_update = true
// CHECK-NEXT: [[B:%[0-9]+]] = pir.quantize(%b, {{.*}}per_update = true
// CHECK-NOT:  per_update
// CHECK:      pir.scaled_matmul({{%[0-9]+}}, [[B]], {{.*}}op_role = "forward"
// CHECK-NOT:  pir.quantize(%b
// CHECK:      pir.quantize({{.*}}bwd_recompute_id = 1
// CHECK:      pir.scaled_matmul({{%[0-9]+}}, [[B]], {{.*}}op_role = "backward"
// CHECK-NOT:  per_update

// Forward and backward each find the dimension that they contract innermost.
// TUNED:      [[B:%[0-9]+]] = pir.quantize(%b,
// TUNED-NEXT: [[TRANSPOSED:%[0-9]+]] = pd_op.transpose([[B]]) {{.*}}per_update = true
// TUNED:      pir.scaled_matmul({{%[0-9]+}}, [[TRANSPOSED]], {{.*}}job = "forward"{{.*}}transpose_y = true
// TUNED:      pir.scaled_matmul({{%[0-9]+}}, [[B]], {{.*}}job = "backward"{{.*}}transpose_y = true
