// RUN: pir-opt --backward="weighted=true" %s | filecheck %s

// The count is taken from before its floor, so that a micro-batch without labels has no weight.
%mask = pd_op.data() {name = "mask"} : tensor<4xf32>
%w = pir.parameter() {parameter_name = "w"} : tensor<4xf32>
%all = pd_op.full_int_array() {value = []} : tensor<0xi64>
%kept = pd_op.multiply(%w, %mask) : tensor<4xf32>
%total = pd_op.sum(%kept, %all) : tensor<f32>
%count = pd_op.sum(%mask, %all) : tensor<f32>
%one = pd_op.full() {value = 1.0} : tensor<f32>
%floored = pd_op.maximum(%count, %one) : tensor<f32>
%loss = pd_op.divide(%total, %floored) : tensor<f32>
pir.shadow_output(%loss) {output_name = "loss"}

// CHECK: %[[COUNT:.*]] = pd_op.sum(%mask,
// CHECK: pir.shadow_output(%[[COUNT]]) {{.*}}"label_count"
// CHECK: %[[SEED:.*]] = pd_op.multiply(%{{.*}}, %[[COUNT]])
// CHECK-NEXT: pir.shadow_output(%[[SEED]]) {{.*}}"label_count@GRAD"
// CHECK: "w@GRAD"
