// RUN: OPT --split-stages="stages=2 layers=1,2" --propagate | filecheck %s
// RUN: not pir-opt %s --split-stages="stages=2 layers=2,2" 2>&1 | filecheck %s --check-prefix COUNT

%x = pd_op.data() {name = "x"} : tensor<8x4xf32>
%a = pir.parameter() {parameter_name = "a"} : tensor<4x4xf32>
%b = pir.parameter() {parameter_name = "b"} : tensor<4x4xf32>
%c = pir.parameter() {parameter_name = "c"} : tensor<4x4xf32>
%0 = pd_op.matmul(%x, %a) {struct_name = "/layers_0/"} : tensor<8x4xf32>
%1 = pd_op.matmul(%0, %b) {struct_name = "/layers_1/"} : tensor<8x4xf32>
%2 = pd_op.matmul(%1, %c) {struct_name = "/layers_2/"} : tensor<8x4xf32>
pir.shadow_output(%2) {output_name = "y"}

// CHECK: layers_0{{.*}} : !f32_8x4_R{{$}}
// CHECK: layers_1{{.*}} : !f32_8x4_R_mesh1
// CHECK: layers_2{{.*}} : !f32_8x4_R_mesh1
// COUNT: error: {{.*}}3
