{
    (%0) = "pd_op.data" () {dtype:float32,name:"learning_rate_0",op_role:0,persistable:[true],place:Place(undefined:0),shape:[1]} : () -> tensor<1xf32>
    (%1) = "pd_op.data" () {dtype:float32,name:"w_velocity_0",op_role:0,persistable:[true],place:Place(undefined:0),shape:[3]} : () -> tensor<3xf32>
    (%2) = "pd_op.data" () {dtype:float32,name:"x",op_role:0,place:Place(undefined:0),shape:[2,3]} : () -> tensor<2x3xf32>
    (%3) = "builtin.parameter" () {op_role:0,parameter_name:"w"} : () -> tensor<3xf32>
    (%4) = "pd_op.matmul" (%2, %3) {op_role:0,transpose_x:false,transpose_y:false} : (tensor<2x3xf32>, tensor<3xf32>) -> tensor<2xf32>
    (%5) = "pd_op.squared_l2_norm" (%4) {op_role:0} : (tensor<2xf32>) -> tensor<1xf32>
    () = "builtin.shadow_output" (%5) {op_role:0,output_name:"loss"} : (tensor<1xf32>) -> 
    (%6) = "pd_op.full" () {dtype:float32,op_role:1,place:Place(cpu),shape:[1],value:1} : () -> tensor<1xf32>
    (%7) = "pd_op.full_like" (%5, %6) {dtype:float32,op_role:1,place:Place(undefined:0)} : (tensor<1xf32>, tensor<1xf32>) -> tensor<1xf32>
    (%8) = "pd_op.squared_l2_norm_grad" (%4, %7) {op_role:1} : (tensor<2xf32>, tensor<1xf32>) -> tensor<2xf32>
    (%9, %10) = "pd_op.matmul_grad" (%2, %3, %8) {op_role:1,transpose_x:false,transpose_y:false} : (tensor<2x3xf32>, tensor<3xf32>, tensor<2xf32>) -> <<NULL TYPE>>, tensor<3xf32>
    (%11) = "pd_op.all_reduce" (%10) {op_role:2,reduce_type:0,ring_id:12} : (tensor<3xf32>) -> tensor<3xf32>
    (%12, %13, %14) = "pd_op.momentum_" (%3, %11, %1, %0, <<NULL VALUE>>) {mu:0.9,multi_precision:false,op_role:2,regularization_coeff:0,regularization_method:"",rescale_grad:1,use_nesterov:false} : (tensor<3xf32>, tensor<3xf32>, tensor<3xf32>, tensor<1xf32>, <<NULL TYPE>>) -> tensor<3xf32>, tensor<3xf32>, <<NULL TYPE>>
}
